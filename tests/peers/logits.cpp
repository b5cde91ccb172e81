// logits MODEL OUT DRAFTS TOKEN...: writes llama.cpp's logits for the tokens as float32, with a float32 KV cache.
// The last DRAFTS of them go to the MTP head instead, one after another, and its logits follow the model's.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "llama-ext.h"
#include "llama.h"

static FILE *out;

static llama_context *context(llama_model *model, llama_context_type type) {
    auto params = llama_context_default_params();
    params.ctx_type = type;
    params.n_threads = params.n_threads_batch = 1;
    params.type_k = params.type_v = GGML_TYPE_F32;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    auto made = llama_init_from_model(model, params);
    if (!made) exit(1);
    return made;
}

static void decode(llama_context *ctx, llama_token *tokens, int count, float *hidden, bool write) {
    std::vector<int8_t> wanted(count, 1);
    auto batch = llama_batch_get_one(tokens, count);
    batch.embd = hidden;
    batch.logits = wanted.data();
    if (llama_decode(ctx, batch)) exit(1);
    int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(ctx)));
    if (write) fwrite(llama_get_logits(ctx), sizeof(float), count * vocabulary, out);
}

int main(int argc, char **argv) {
    std::vector<llama_token> tokens;
    for (int n = 4; n < argc; n++) tokens.push_back(atoi(argv[n]));
    int drafts = atoi(argv[3]), prompt = tokens.size() - drafts;
    auto params = llama_model_default_params();
    params.load_mtp = drafts > 0;
    auto model = llama_model_load_from_file(argv[1], params);
    if (!model || !(out = fopen(argv[2], "wb"))) return 1;

    auto trunk = context(model, LLAMA_CONTEXT_TYPE_DEFAULT);
    llama_set_embeddings_nextn(trunk, drafts > 0, false);
    decode(trunk, tokens.data(), prompt, nullptr, true);
    if (drafts) {
        auto head = context(model, LLAMA_CONTEXT_TYPE_MTP);
        llama_set_embeddings_nextn(head, true, true);
        decode(head, &tokens[1], prompt - 1, llama_get_embeddings_nextn(trunk), false);
        float *hidden = llama_get_embeddings_nextn_ith(trunk, prompt - 1);
        for (int n = 0; n < drafts; n++) {
            decode(head, &tokens[prompt + n], 1, hidden, true);
            hidden = llama_get_embeddings_nextn_ith(head, 0);
        }
    }
    return fclose(out);
}
