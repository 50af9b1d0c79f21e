"""vLLM's routes that run no prompt, as of release 0.36. A POST to any other is closed."""

from admission.apis.common import HELPERS, helper, management

PASSED = (
    *HELPERS,
    helper("other", "/render", "/derender", "/ping", "/is_scaling_elastic_ep"),
    management(
        # Adapters
        "/v1/load_lora_adapter",
        "/v1/unload_lora_adapter",
        "/adapters",
        # The engine
        "/abort_requests",
        "/checkpoint/prepare",
        "/checkpoint/restore",
        "/collective_rpc",
        "/pause",
        "/resume",
        "/scale_elastic_ep",
        "/sleep",
        "/v1/fault_tolerance/apply",
        "/wake_up",
        # Caches and the profiler
        "/release_kv_cache_memory",
        "/reset_encoder_cache",
        "/reset_mm_cache",
        "/reset_prefix_cache",
        "/start_profile",
        "/stop_profile",
        # Weights
        "/finish_weight_update",
        "/init_weight_transfer_engine",
        "/shutdown_weight_transfer_engine",
        "/start_draft_weight_update",
        "/start_weight_update",
        "/update_weight_version",
        "/update_weights",
        "/weight_checker",
    ),
)
