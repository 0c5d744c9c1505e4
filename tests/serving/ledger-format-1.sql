-- A ledger as format 1 wrote it. Every later release must still open it whole.
BEGIN TRANSACTION;
CREATE TABLE attempts (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        scope TEXT NOT NULL,     -- a hash of the model, engine, devices and wish
        model TEXT NOT NULL,
        engine TEXT NOT NULL,
        owner TEXT,              -- the process that is loading or serving it; NULL once it let go
        attempt TEXT NOT NULL,   -- JSON, as are the next two
        lessons TEXT NOT NULL,
        fallbacks TEXT NOT NULL, -- all that are in force, earlier attempts' too
        memory_used INTEGER,     -- of the host, as last seen while serving
        memory_total INTEGER
    );
INSERT INTO "attempts" VALUES(1,'0469e2d3f77e2cdfb49b582b310565d7','llama3-8b','0.3.38-f5e6915-dirty+39dc6057',NULL,'{"started":1798184262.6832862,"seconds":3.1965665899997475,"outcome":"failed","settings":{"context":92416,"ubatch":512,"batch":512,"gpu_layers":33,"cpu_moe_layers":0,"kv_type":"f16","swa_full":false,"parallel":4,"flash_attn":"auto","load_mode":"mmap","no_host":false,"devices":["SIM0"],"layer_split":[33],"op_offload":true,"repack":true,"rope_scaling":null,"rope_scale":null,"speculation":24,"prompt_cache":4294967296,"moe_cache":0,"draft":false,"projector_on_gpu":false},"predicted":[{"device":"SIM0","weights":4222435328,"cache":12113149952,"compute":217761920,"mapped":0},{"device":"CPU","weights":295501824,"cache":0,"compute":129685632,"mapped":295501824}],"actual":[],"pages_from_disk":false,"failure":{"cause":"kv_cache","device":"SIM0","bytes":12113149952,"words":"ggml_backend_cuda_buffer_type_alloc_buffer: allocating 11552.00 MiB on device 0: cudaMalloc failed: out of memory\nggml_backend_buft_alloc_buffer_n_default: failed to allocate SIM0 buffer of size 12113149952\nllama_init_from_model: failed to initialize the context: failed to allocate buffer for kv cache"},"fallbacks":[]}','{"corrections":{},"ceilings":{}}','[]',NULL,NULL);
INSERT INTO "attempts" VALUES(2,'0469e2d3f77e2cdfb49b582b310565d7','llama3-8b','0.3.38-f5e6915-dirty+39dc6057',NULL,'{"started":1798184266.0072553,"seconds":0.031002155000351195,"outcome":"loaded","settings":{"context":59904,"ubatch":512,"batch":512,"gpu_layers":33,"cpu_moe_layers":0,"kv_type":"f16","swa_full":false,"parallel":4,"flash_attn":"auto","load_mode":"mmap","no_host":false,"devices":["SIM0"],"layer_split":[33],"op_offload":true,"repack":true,"rope_scaling":null,"rope_scale":null,"speculation":24,"prompt_cache":4294967296,"moe_cache":0,"draft":false,"projector_on_gpu":false},"predicted":[{"device":"SIM0","weights":4222435328,"cache":7851737088,"compute":183949440,"mapped":0},{"device":"CPU","weights":295501824,"cache":0,"compute":95873152,"mapped":295501824}],"actual":[{"device":"SIM0","weights":4222435328,"cache":7851737088,"compute":183949440,"mapped":0},{"device":"CPU","weights":295501824,"cache":0,"compute":95873152,"mapped":295501824}],"pages_from_disk":false,"failure":null,"fallbacks":[{"cause":"kv_cache","setting":"context","before":92416,"after":59904,"time":1798184266.0069654}]}','{"corrections":{"withheld":{"SIM0":4295147520}},"ceilings":{},"available":{"SIM0":12799787008}}','[{"cause":"kv_cache","setting":"context","before":92416,"after":59904,"time":1798184266.0069654}]',NULL,NULL);
CREATE TABLE baselines (
        setup TEXT NOT NULL,     -- a hash of the model and devices
        wish TEXT NOT NULL,
        model TEXT NOT NULL,
        engine TEXT NOT NULL,
        settings TEXT NOT NULL,
        memory TEXT NOT NULL,
        UNIQUE (setup, wish)
    );
INSERT INTO "baselines" VALUES('676598c4d369fd161d9c6f124b02bfa2','fac8e3a3110f2cc9137348625f731eee','llama3-8b','0.3.38-f5e6915-dirty+39dc6057','{"context":92416,"ubatch":512,"batch":512,"gpu_layers":33,"cpu_moe_layers":0,"kv_type":"f16","swa_full":false,"parallel":4,"flash_attn":"auto","load_mode":"mmap","no_host":false,"devices":["SIM0"],"layer_split":[33],"op_offload":true,"repack":true,"rope_scaling":null,"rope_scale":null,"speculation":24,"prompt_cache":0,"moe_cache":0,"draft":false,"projector_on_gpu":false}','[{"device":"SIM0","weights":4222435328,"cache":12113149952,"compute":217761920,"mapped":0},{"device":"CPU","weights":295501824,"cache":0,"compute":129685632,"mapped":295501824}]');
CREATE INDEX attempts_by_scope ON attempts (scope, id);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('attempts',2);
COMMIT;
PRAGMA user_version = 1;
