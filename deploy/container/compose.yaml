# MODEL_DIR is the vendor's folder: the weights, h2o_lightning_shim.py and serve_config.json.
# Take vLLM's release and any further flags from the serve.sh in it. Needs Compose 2.30 or later.
x-model: &model
  - ${MODEL_DIR:?set MODEL_DIR to the folder of the model}:/model:ro

services:
  vllm:
    image: vllm/vllm-openai:v0.30.0
    command: [/model, --served-model-name=h2oai/h2o-lightning-4b, --max-model-len=40960]
    volumes: *model
    gpus: all
    ipc: host
    restart: unless-stopped

  shim:
    # This image has the Pillow that the latest shim asks for.
    image: vllm/vllm-openai:v0.30.0
    entrypoint: [python3, /model/h2o_lightning_shim.py]
    command: [--config=/model/serve_config.json, "--vllm=http://vllm:8000", --host=0.0.0.0, --port=8741]
    volumes: *model
    init: true
    depends_on: [vllm]
    restart: unless-stopped

  proxy:
    image: admission-proxy:0.3.0
    build: {context: ../.., dockerfile: deploy/container/Dockerfile}
    environment:
      ADMIT_CAP: "32000"
      ADMIT_UPSTREAM: http://shim:8741
      ADMIT_SHIM: /model/h2o_lightning_shim.py
    volumes: *model
    # Set ADMIT_API_KEY above before publishing this beyond the host.
    ports: ["127.0.0.1:18092:18092"]
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 30s
    # Compose stops in reverse order, so the servers stay up while the proxy drains.
    depends_on: [shim]
    restart: unless-stopped
