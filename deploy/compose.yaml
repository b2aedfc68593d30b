# A prefill and a decode server on two GPUs of one machine. Clients talk to port 8000.
#   export VLLM_API_KEY=$(openssl rand -hex 16)
#   export MONOSERVE_ADMIN_KEY=$(openssl rand -hex 16)    # without it, control routes such as /sleep are closed
#   docker compose -f deploy/compose.yaml up --build

x-server: &server
  build: ..
  restart: unless-stopped # UCX can abort a prefill server whose reader dies
  stop_grace_period: 40s
  # UCX copies from GPU to GPU only between processes that share these namespaces and see both cards. Else it uses TCP.
  pid: host
  ipc: host
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: 2, capabilities: [gpu]}]
  volumes: ["cache:/cache"]

services:
  prefill:
    <<: *server
    command: ["${MODEL:-Qwen/Qwen3-8B}", --port, "8100", --kv-role, producer]
    environment:
      CUDA_VISIBLE_DEVICES: "0,1" # a server computes on the first
      VLLM_API_KEY: ${VLLM_API_KEY:?set VLLM_API_KEY}
      MONOSERVE_ADMIN_KEY: ${MONOSERVE_ADMIN_KEY:-}
  decode:
    <<: *server
    command: ["${MODEL:-Qwen/Qwen3-8B}", --prefill-peer, "http://prefill:8100"]
    environment:
      CUDA_VISIBLE_DEVICES: "1,0"
      VLLM_API_KEY: ${VLLM_API_KEY:?set VLLM_API_KEY}
      MONOSERVE_ADMIN_KEY: ${MONOSERVE_ADMIN_KEY:-}
    ports: ["8000:8000"]

volumes:
  cache:
