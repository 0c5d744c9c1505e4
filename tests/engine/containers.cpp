// The three functions through which the engine hands over C++ containers, with contents that the test knows.
#include <string>
#include <vector>

#include "llama-ext.h"
#include "mtmd.h"

static ggml_tensor tensors[64];

extern "C" ggml_tensor * tensor_at(size_t index) {
    return &tensors[index];
}

// The "model" is the count of tensors. Every other name is too long to be kept inside a string.
const std::vector<std::pair<std::string, ggml_tensor *>> & llama_internal_get_tensor_map(const llama_model * model) {
    static std::vector<std::pair<std::string, ggml_tensor *>> by_name;
    by_name.clear();
    for (size_t index = 0; index < (size_t) model; index++) {
        std::string name = "blk." + std::to_string(index) + (index % 2 ? ".ffn_gate_up_exps.weight" : ".bias");
        name.copy(tensors[index].name, name.size());
        by_name.emplace_back(name, &tensors[index]);
    }
    return by_name;
}

// The "context" is the count of buffer types.
llama_memory_breakdown llama_get_memory_breakdown(const llama_context * context) {
    llama_memory_breakdown sizes;
    for (size_t key = 1; key <= (size_t) context; key++) {
        sizes[(ggml_backend_buffer_type_t) key] = {10 * key, 20 * key, 30 * key};
    }
    return sizes;
}

mtmd_memory_usage mtmd_get_memory_usage(const char * path, mtmd_context_params) {
    if (!*path) {
        return {{}, -1, false};
    }
    return {{{(ggml_backend_dev_t) 1, 100}, {(ggml_backend_dev_t) 2, 200}}, 256, true};
}
