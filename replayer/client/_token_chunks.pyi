from replayer.client.token_chunks import TokenChunks as TokenChunks, read_ready as read_ready
