"""SGLang's routes that run no prompt, as of release 1.0.1. A POST to any other is closed."""

from admission.apis.common import HELPERS, WRITING_METHODS, helper, management

PASSED = (
    *HELPERS,
    helper("other", "/parse_function_call", "/separate_reasoning"),
    management(
        # Adapters and corpora
        "/add_external_corpus",
        "/load_lora_adapter",
        "/load_lora_adapter_from_tensors",
        "/remove_external_corpus",
        "/unload_lora_adapter",
        # The engine
        "/abort_request",
        "/checkpoint/prepare",
        "/checkpoint/restore",
        "/continue_generation",
        "/pause_generation",
        "/pd_role_switch",
        "/set_internal_state",
        # Caches
        "/hicache/storage-backend",
        "/hicache/storage-backend/clear",
        "/unified-cache/external-linker",
        # Weights
        "/begin_weight_update",
        "/destroy_weights_update_group",
        "/end_weight_update",
        "/init_weights_send_group_for_remote_instance",
        "/init_weights_update_group",
        "/plugin_weight_update",
        "/send_weights_to_remote_instance",
        "/update_weight_version",
        "/update_weights_from_disk",
        "/update_weights_from_distributed",
        "/update_weights_from_ipc",
        "/update_weights_from_tensor",
    ),
    # These act on a GET too.
    management(
        "/close_session",
        "/configure_logging",
        "/dump_expert_distribution_record",
        "/flush_cache",
        "/freeze_gc",
        "/get_weights_by_name",
        "/open_session",
        "/release_memory_occupation",
        "/resume_memory_occupation",
        "/set_trace_level",
        "/slow_down",
        "/start_expert_distribution_record",
        "/start_profile",
        "/stop_expert_distribution_record",
        "/stop_profile",
        "/weights_checker",
        methods=("GET", "HEAD", *WRITING_METHODS),
    ),
)
