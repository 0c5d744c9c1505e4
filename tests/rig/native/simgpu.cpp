// A ggml backend that behaves like a discrete GPU with limited memory and computes on the CPU.
// The real engine places tensors on it, sizes its buffers and fails on it. gpu.py lists the knobs.

#include "accounts.h"
#include "ggml-backend-impl.h"

#include <sys/mman.h>

#include <chrono>
#include <cmath>
#include <cstring>
#include <deque>
#include <thread>
#include <utility>

extern "C" void ggml_log_internal(enum ggml_log_level level, const char * format, ...);

namespace {

const bool        hollow     = env_number("SIMGPU_HOLLOW");
const bool        integrated = env_number("SIMGPU_INTEGRATED");
const std::string fault      = env("SIMGPU_FAULT");

struct Gpu : Account {
    bool holds_layers = false;
    bool has_failed   = false;

    ggml_backend_device      device{};
    ggml_backend_buffer_type buft{};
};

Gpu & gpu_of(ggml_backend_dev_t device) { return *static_cast<Gpu *>(device->context); }

bool is_layer_weight(const ggml_tensor * tensor) { return tensor && std::strncmp(tensor->name, "blk.", 4) == 0; }

// Buffers

void set_tensor(ggml_backend_buffer_t buffer, ggml_tensor * tensor, const void * data, size_t offset, size_t size) {
    gpu_of(buffer->buft->device).holds_layers |= is_layer_weight(tensor);
    if (!hollow) {
        std::memcpy(static_cast<char *>(tensor->data) + offset, data, size);
    }
}

void get_tensor(ggml_backend_buffer_t, const ggml_tensor * tensor, void * data, size_t offset, size_t size) {
    const bool corrupt = fault == "nan" && std::strcmp(tensor->name, "result_output") == 0;
    if (tensor->type == GGML_TYPE_F32 && (hollow || corrupt)) {
        for (size_t i = 0; i < size / sizeof(float); i++) {
            static_cast<float *>(data)[i] = corrupt ? NAN : float((i * 2654435761u) % 1009) / 100;
        }
    } else if (hollow) {
        std::memset(data, 0, size);
    } else {
        std::memcpy(data, static_cast<const char *>(tensor->data) + offset, size);
    }
}

ggml_backend_buffer_t alloc_buffer(ggml_backend_buffer_type_t buft, size_t size) {
    Gpu & gpu = gpu_of(buft->device);
    if (!gpu.take(size)) {
        ggml_log_internal(GGML_LOG_LEVEL_ERROR,
            "ggml_backend_cuda_buffer_type_alloc_buffer: allocating %.2f MiB on device %d: cudaMalloc failed: out of memory\n",
            double(size) / MiB, gpu.index);
        return nullptr;
    }
    void * base = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    GGML_ASSERT(base != MAP_FAILED);

    ggml_backend_buffer_i iface{};
    iface.get_base    = [](ggml_backend_buffer_t b) { return b->context; };
    iface.set_tensor  = set_tensor;
    iface.get_tensor  = get_tensor;
    iface.free_buffer = [](ggml_backend_buffer_t b) {
        munmap(b->context, b->size);
        gpu_of(b->buft->device).release(b->size);
    };
    iface.clear = [](ggml_backend_buffer_t b, uint8_t value) {
        if (value == 0) {
            madvise(b->context, b->size, MADV_DONTNEED);  // zeroes without touching the pages
        } else if (!hollow) {
            std::memset(b->context, value, b->size);
        }
    };
    return ggml_backend_buffer_init(buft, iface, base, size);
}

// Some backends need scratch space behind an op's result. Unlike the pool, a dry run sees it.
size_t get_alloc_size(ggml_backend_buffer_type_t, const ggml_tensor * tensor) {
    static const size_t per_token = env_number("SIMGPU_EXPAND_KIB") * 1024;
    const size_t tokens = tensor->op == GGML_OP_FLASH_ATTN_EXT ? tensor->ne[2] * tensor->ne[3] : 0;
    return ggml_nbytes(tensor) + tokens * per_token;
}

// Compute

// Like CUDA's pool: scratch memory that no dry run reports, taken on first use and fatal when it is missing.
void grow_pool(Gpu & gpu, ggml_cgraph * graph) {
    int64_t tokens = 0;
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
        const ggml_tensor * node = ggml_graph_node(graph, i);
        if (node->op == GGML_OP_MUL_MAT && is_layer_weight(node->src[0])) {
            tokens = std::max(tokens, ggml_nrows(node->src[1]));
        }
    }
    const size_t wanted = tokens * env_number("SIMGPU_POOL_KIB") * 1024;
    if ((wanted > gpu.pool && !gpu.take(wanted - gpu.pool)) || gpu.knob(".hidden") > gpu.reported_free()) {
        ggml_log_internal(GGML_LOG_LEVEL_ERROR, "CUDA error: out of memory\n");
        ggml_log_internal(GGML_LOG_LEVEL_ERROR, "  current device: %d, in function alloc at ggml-cuda.cu:1\n", gpu.index);
        ggml_log_internal(GGML_LOG_LEVEL_ERROR, "  cuMemCreate(&handle, reserve_size, &prop, 0)\n");
        ggml_abort("ggml-cuda.cu", 1, "CUDA error");
    }
    gpu.pool = std::max(gpu.pool, wanted);
}

// Like Metal: a failed step is only logged, its results are garbage, and it is the next step that is refused.
void fail_late(Gpu & gpu) {
    if (gpu.has_failed && std::filesystem::remove(state_dir / (gpu.name + ".late"))) {
        ggml_log_internal(GGML_LOG_LEVEL_ERROR, "ggml_metal_synchronize: error: command buffer 0 failed with status 5\n");
        ggml_log_internal(GGML_LOG_LEVEL_ERROR, "error: Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)\n");
    }
}

// A model of a card's timing: a step reads its weights and its cache once, however many tokens share it.
std::chrono::duration<double> reading_time(ggml_cgraph * graph) {
    static const double bytes_a_second = 1e9 * env_number("SIMGPU_GBPS");
    double              bytes          = 0;
    for (int i = 0; bytes_a_second && i < ggml_graph_n_nodes(graph); i++) {
        const ggml_tensor * node = ggml_graph_node(graph, i);
        ggml_tensor * const * source = node->src;
        if (node->op == GGML_OP_FLASH_ATTN_EXT) {
            bytes += ggml_nbytes(source[1]) + ggml_nbytes(source[2]);
        } else if (node->op == GGML_OP_MUL_MAT_ID) {
            const int64_t experts = source[0]->ne[2];
            bytes += ggml_nbytes(source[0]) / experts * std::min(experts, ggml_nelements(source[2]));
        } else if (node->op == GGML_OP_MUL_MAT && !ggml_is_empty(node)) {
            bytes += ggml_nbytes(source[0]);
        }
    }
    return std::chrono::duration<double>(bytes ? bytes / bytes_a_second : 0);
}

ggml_backend_t cpu_of(ggml_backend_t backend) { return static_cast<ggml_backend_t>(backend->context); }

ggml_backend_t init_backend(ggml_backend_dev_t device, const char *) {
    static ggml_guid guid = {'s', 'i', 'm', 'u', 'l', 'a', 't', 'e', 'd', ' ', 'g', 'p', 'u', 0, 0, 1};
    ggml_backend_i iface{};
    iface.get_name = [](ggml_backend_t b) { return gpu_of(b->device).name.c_str(); };
    iface.free     = [](ggml_backend_t b) {
        Gpu & gpu = gpu_of(b->device);
        gpu.release(std::exchange(gpu.pool, 0));
        ggml_backend_free(cpu_of(b));
        delete b;
    };
    iface.synchronize   = [](ggml_backend_t b) { fail_late(gpu_of(b->device)); };
    iface.graph_compute = [](ggml_backend_t b, ggml_cgraph * graph) {
        Gpu & gpu = gpu_of(b->device);
        if (gpu.has_failed) {
            return GGML_STATUS_FAILED;
        }
        gpu.has_failed = fault == "late" && gpu.knob(".late");
        grow_pool(gpu, graph);
        const auto done   = std::chrono::steady_clock::now() + reading_time(graph);
        const auto status = hollow || gpu.has_failed ? GGML_STATUS_SUCCESS : ggml_backend_graph_compute(cpu_of(b), graph);
        std::this_thread::sleep_until(done);
        return status;
    };
    return new ggml_backend{&guid, iface, device, ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr)};
}

void set_n_threads(ggml_backend_t backend, int n_threads) {
    ggml_backend_t     cpu = cpu_of(backend);
    ggml_backend_reg_t reg = ggml_backend_dev_backend_reg(ggml_backend_get_device(cpu));
    reinterpret_cast<ggml_backend_set_n_threads_t>(
        ggml_backend_reg_get_proc_address(reg, "ggml_backend_set_n_threads"))(cpu, n_threads);
}

// Devices

// The scheduler asks this for every op whose weights stayed in host memory.
bool offload_op(ggml_backend_dev_t device, const ggml_tensor * op) {
    if (!is_layer_weight(op->src[0])) {
        return false;
    }
    if (fault == "split" && gpu_of(device).holds_layers) {
        ggml_abort("ggml-backend.cpp", 1, "GGML_ASSERT(n_inputs < GGML_SCHED_MAX_SPLIT_INPUTS) failed");
    }
    const int64_t tokens = op->op == GGML_OP_MUL_MAT_ID ? op->ne[2] : op->op == GGML_OP_MUL_MAT ? op->ne[1] : ggml_nrows(op);
    return tokens >= 32;
}

void describe(Gpu & gpu, ggml_backend_reg_t reg) {
    gpu.buft.device               = &gpu.device;
    gpu.buft.iface.get_name       = [](ggml_backend_buffer_type_t t) { return gpu_of(t->device).name.c_str(); };
    gpu.buft.iface.get_alignment  = [](ggml_backend_buffer_type_t) { return size_t(128); };
    gpu.buft.iface.get_alloc_size = get_alloc_size;
    gpu.buft.iface.alloc_buffer   = alloc_buffer;

    gpu.device.reg     = reg;
    gpu.device.context = &gpu;

    ggml_backend_device_i & iface = gpu.device.iface;
    iface.get_name        = [](ggml_backend_dev_t d) { return gpu_of(d).name.c_str(); };
    iface.get_description = [](ggml_backend_dev_t) { return "Simulated GPU"; };
    iface.get_type        = [](ggml_backend_dev_t) { return integrated ? GGML_BACKEND_DEVICE_TYPE_IGPU : GGML_BACKEND_DEVICE_TYPE_GPU; };
    iface.get_buffer_type = [](ggml_backend_dev_t d) { return &gpu_of(d).buft; };
    iface.supports_buft   = [](ggml_backend_dev_t d, ggml_backend_buffer_type_t t) { return t == &gpu_of(d).buft; };
    iface.supports_op     = [](ggml_backend_dev_t, const ggml_tensor * op) {
        return ggml_backend_dev_supports_op(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU), op);
    };
    iface.get_memory = [](ggml_backend_dev_t d, size_t * free, size_t * total) {
        *free  = gpu_of(d).reported_free();
        *total = gpu_of(d).capacity;
    };
    iface.get_props = [](ggml_backend_dev_t d, ggml_backend_dev_props * props) {
        props->name              = ggml_backend_dev_name(d);
        props->description       = ggml_backend_dev_description(d);
        props->type              = ggml_backend_dev_type(d);
        props->caps.mmap_support = !integrated;
        ggml_backend_dev_memory(d, &props->memory_free, &props->memory_total);
    };
    iface.init_backend = init_backend;
    iface.offload_op   = offload_op;
}

std::deque<Gpu> gpus;

}  // namespace

extern "C" ggml_backend_reg_t ggml_backend_init() {
    static ggml_backend_reg reg{};
    if (gpus.empty()) {
        for (const Account & account : all_accounts()) {
            describe(gpus.emplace_back(Gpu{account}), &reg);
        }
    }
    reg.api_version            = GGML_BACKEND_API_VERSION;
    reg.iface.get_name         = [](ggml_backend_reg_t) { return "SIM"; };
    reg.iface.get_device_count = [](ggml_backend_reg_t) { return gpus.size(); };
    reg.iface.get_device       = [](ggml_backend_reg_t, size_t i) { return &gpus[i].device; };
    reg.iface.get_proc_address = [](ggml_backend_reg_t, const char * name) {
        return std::strcmp(name, "ggml_backend_set_n_threads") == 0 ? reinterpret_cast<void *>(set_n_threads) : nullptr;
    };
    return &reg;
}
