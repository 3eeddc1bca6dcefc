// The metronome's streams as vLLM 0.36 writes them: its fields, an id for each request, and a write for each event.

// `format` is JSON with ' in place of each quote.
static void say(Request *r, const char *name, const char *format, ...) {
    char quoted[2048], json[4096], out[4200];
    size_t i = 0;
    do quoted[i] = format[i] == '\'' ? '"' : format[i];
    while (format[i++]);
    va_list values;
    va_start(values, format);
    int size = vsnprintf(json, sizeof json, quoted, values) + 8;
    va_end(values);
    if (name) size = sprintf(out, "%zx\r\nevent: %s\ndata: %s\n\n\r\n", size + strlen(name) + 8, name, json);
    else size = event(out, json);
    if (r->fd >= 0) transmit(r->fd, out, size);
}

#define OPENING(object) "{'id':'cmpl-%016x','object':'" object "','created':1798676097,'model':'metronome','choices':["
#define CHAT_OPENING OPENING("chat.completion.chunk")
#define USAGE "],'usage':{'prompt_tokens':%d,'total_tokens':%d,'completion_tokens':%d," \
              "'prompt_tokens_details':{'cached_tokens':0}},'system_fingerprint':'vllm'}"
#define PART "{'content_index':0,'item_id':'msg_%016x','output_index':0,'part':{'annotations':[],'text':'%.*s'," \
             "'type':'output_text','logprobs':[]},'sequence_number':%d,'type':'%s'}"
#define ITEM "{'id':'msg_%016x','content':[{'annotations':[],'text':'%.*s','type':'output_text'}],'role':'assistant'," \
             "'status':'incomplete','type':'message','phase':null}"
#define RESPONSE "{'response':{'id':'resp_%016x','created_at':1798676097,'instructions':null,'metadata':null," \
    "'model':'metronome','object':'response','parallel_tool_calls':true,'temperature':1.0,'tool_choice':'none'," \
    "'tools':[],'top_p':1.0,'background':false,'max_tool_calls':null,'previous_response_id':null,'prompt':null," \
    "'prompt_cache_options':null,'prompt_cache_key':null,'prompt_cache_retention':null,'reasoning':null," \
    "'safety_identifier':null,'service_tier':'auto','text':null,'top_logprobs':null,'truncation':'disabled'," \
    "'user':null,'presence_penalty':0.0,'frequency_penalty':0.0,'kv_transfer_params':null,'ec_transfer_params':null," \
    "'input_messages':null,'output_messages':null,"

static void open_stream(Request *r) {
    static const char *openers[] = {"response.created", "response.in_progress"};
    if (r->api != RESPONSES) return;
    for (int i = 0; i < 2; i++)
        say(r, openers[i], RESPONSE "'output':[],'status':'in_progress','usage':null},'sequence_number':%d,'type':'%s'}",
            r->id, i, openers[i]);
}

static void before_first_token(Request *r) {
    if (r->api == CHAT)
        say(r, NULL, CHAT_OPENING "{'index':0,'delta':{'role':'assistant','content':''},'logprobs':null,"
            "'finish_reason':null}],'prompt_token_ids':null,'prompt_text':null}", r->id);
    if (r->api == RESPONSES) {
        say(r, "response.output_item.added",
            "{'item':" ITEM ",'output_index':0,'sequence_number':2,'type':'response.output_item.added'}", r->id, 0, "");
        say(r, "response.content_part.added", PART, r->id, 0, "", 3, "response.content_part.added");
    }
    if (r->api == MESSAGES) {
        say(r, "message_start", "{'type':'message_start','message':{'id':'chatcmpl-%016x','type':'message',"
            "'role':'assistant','content':[],'model':'metronome','stop_reason':null,'stop_sequence':null,"
            "'usage':{'input_tokens':%d,'output_tokens':0}}}", r->id, r->prompt_words);
        say(r, "content_block_start", "{'type':'content_block_start','content_block':{'type':'text','text':''},'index':0}");
    }
}

static void after_last_token(Request *r) {
    static char text[2048];  // stands for the whole answer, which the Responses API repeats
    int in = r->prompt_words, out = r->tokens, size = 5 * out < (int)sizeof text ? 5 * out : (int)sizeof text;
    if (!*text) memset(text, 'a', sizeof text);
    if (r->api == RESPONSES) {
        say(r, "response.output_text.done", "{'content_index':0,'item_id':'msg_%016x','logprobs':[],'output_index':0,"
            "'sequence_number':%d,'text':'%.*s','type':'response.output_text.done'}", r->id, out + 4, size, text);
        say(r, "response.content_part.done", PART, r->id, size, text, out + 5, "response.content_part.done");
        say(r, "response.output_item.done", "{'item':" ITEM ",'output_index':0,'sequence_number':%d,"
            "'type':'response.output_item.done'}", r->id, size, text, out + 6);
        say(r, "response.incomplete", RESPONSE "'output':[" ITEM "],'status':'incomplete','incomplete_details':"
            "{'reason':'max_output_tokens'},'usage':{'input_tokens':%d,'output_tokens':%d,'total_tokens':%d}},"
            "'sequence_number':%d,'type':'response.incomplete'}", r->id, r->id, size, text, in, out, in + out, out + 7);
    } else if (r->api == MESSAGES) {
        say(r, "content_block_stop", "{'type':'content_block_stop','index':0}");
        say(r, "message_delta", "{'type':'message_delta','delta':{'stop_reason':'max_tokens','stop_sequence':null},"
            "'usage':{'input_tokens':%d,'output_tokens':%d}}", in, out);
        say(r, "message_stop", "{'type':'message_stop'}");
    } else {
        if (r->usage) say(r, NULL, r->api ? CHAT_OPENING USAGE : OPENING("text_completion") USAGE, r->id, in, in + out, out);
        say(r, NULL, "[DONE]");
    }
    if (r->fd >= 0) transmit(r->fd, "0\r\n\r\n", 5);
}

static void send_token(Request *r) {
    static const char *marks[] = {".\\n\\n", "\\n", " \\\"", "\\\",", "\xe2\x80\x99s"};  // one token in ten
    const char *text = rand() % 10 ? word() : marks[rand() % 5], *finish = r->sent == r->tokens ? "\"length\"" : "null";
    if (r->sent == 1) before_first_token(r);
    if (r->api == COMPLETIONS)
        say(r, NULL, OPENING("text_completion") "{'index':0,'text':'%s','logprobs':null,'finish_reason':%s,"
            "'stop_reason':null,'prompt_token_ids':null,'token_ids':null,'weight_versions':null}],"
            "'kv_transfer_params':null}", r->id, text, finish);
    if (r->api == CHAT)
        say(r, NULL, CHAT_OPENING "{'index':0,'delta':{'content':'%s'},'logprobs':null,'finish_reason':%s,"
            "'token_ids':null}],'kv_transfer_params':null}", r->id, text, finish);
    if (r->api == RESPONSES)
        say(r, "response.output_text.delta", "{'content_index':0,'delta':'%s','item_id':'msg_%016x','logprobs':[],"
            "'output_index':0,'sequence_number':%d,'type':'response.output_text.delta'}", text, r->id, r->sent + 3);
    if (r->api == MESSAGES)
        say(r, "content_block_delta", "{'type':'content_block_delta','delta':{'type':'text_delta','text':'%s'},'index':0}",
            text);
    if (r->sent == r->tokens) after_last_token(r);
}
