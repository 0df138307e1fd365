"""A bare llama.cpp context with no cache: the oracle for answers, and the floor for speed.

It shares no code with kvfs.
"""

import ctypes
import os

import llama_cpp as llama
import numpy as np

BATCH = 512
# Batch shape alone moves the tiny models' logits by under 0.003, and wrong state by over 0.1.
# On a GPU that noise is usually under 0.04, with rare peaks of twice that.
TOLERANCE = 0.08 if llama.llama_supports_gpu_offload() else 0.02

_silence = llama.llama_log_callback(lambda *message: None)


class Cold:
    def __init__(self, path, context=8192, threads=1, gpu_layers=-1):
        llama.llama_log_set(_silence, None)
        llama.llama_backend_init()
        settings = llama.llama_model_default_params()
        settings.n_gpu_layers = gpu_layers
        self.model = llama.llama_model_load_from_file(os.fsencode(path), settings)
        self.vocabulary = llama.llama_model_get_vocab(self.model)
        self.size = llama.llama_vocab_n_tokens(self.vocabulary)
        params = llama.llama_context_default_params()
        params.n_ctx, params.n_batch, params.n_ubatch = context, BATCH, BATCH
        params.n_threads = params.n_threads_batch = threads
        params.flash_attn_type, params.swa_full = 1, False
        self.context = llama.llama_init_from_model(self.model, params)
        self.memory = llama.llama_get_memory(self.context)

    def close(self):
        llama.llama_free(self.context)
        llama.llama_model_free(self.model)

    def tokenize(self, text, special=True):
        data = text.encode()
        ids = (llama.llama_token * (len(data) + 2))()
        count = llama.llama_tokenize(self.vocabulary, data, len(data), ids, len(ids), True, special)
        return ids[:count]

    def text(self, tokens):
        buffer = ctypes.create_string_buffer(256)
        pieces = []
        for token in tokens:
            length = llama.llama_token_to_piece(self.vocabulary, token, buffer, 256, 0, False)
            pieces.append(buffer.raw[:length])
        return b"".join(pieces).decode(errors="replace")

    def reset(self):
        llama.llama_memory_clear(self.memory, False)

    def truncate(self, length):
        assert llama.llama_memory_seq_rm(self.memory, 0, length, -1)

    def decode(self, tokens):
        """Go on from what the context holds. Returns the logits after the last token."""
        for start in range(0, len(tokens), BATCH):
            part = tokens[start : start + BATCH]
            ids = (llama.llama_token * len(part))(*part)
            assert llama.llama_decode(self.context, llama.llama_batch_get_one(ids, len(part))) == 0
        logits = llama.llama_get_logits_ith(self.context, -1)
        return np.ctypeslib.as_array(logits, (self.size,)).copy()

    def logits(self, tokens):
        self.reset()
        return self.decode(tokens)

    def load_file(self, path):
        """Load a sequence file, and return its tokens."""
        capacity = llama.llama_n_ctx(self.context)
        ids, count = (llama.llama_token * capacity)(), ctypes.c_size_t()
        name = os.fsencode(path)
        assert llama.llama_state_seq_load_file(self.context, name, 0, ids, capacity, count)
        return ids[: count.value]

    def save_file(self, path, tokens):
        ids = (llama.llama_token * len(tokens))(*tokens)
        assert llama.llama_state_seq_save_file(self.context, os.fsencode(path), 0, ids, len(ids))

    def answer(self, prompt, count):
        logits, tokens = self.logits(self._tokens(prompt)), []
        while len(tokens) < count:
            if llama.llama_vocab_is_eog(self.vocabulary, token := int(logits.argmax())):
                break
            tokens.append(token)
            logits = self.decode([token])
        return self.text(tokens)

    def agrees(self, prompt, answer, max_tokens=32):
        """Whether an answer is all of the greedy one. A tie within the noise may go either way.

        Only for the tiny models, whose text tokenizes back to what they generated.
        """
        logits, tokens = self.logits(self._tokens(prompt)), self.tokenize(answer, special=False)
        for token in tokens:
            if logits[token] < logits.max() - TOLERANCE:
                return False
            logits = self.decode([token])
        if len(tokens) >= max_tokens:
            return len(tokens) == max_tokens
        likeliest = np.flatnonzero(logits >= logits.max() - TOLERANCE).tolist()
        return any(llama.llama_vocab_is_eog(self.vocabulary, token) for token in likeliest)

    def _tokens(self, prompt):
        return self.tokenize(prompt) if isinstance(prompt, str) else list(prompt)
