from replayer.client.token_chunks import TokenChunks as TokenChunks, read_sockets as read_sockets
