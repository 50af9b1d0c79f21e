# KServe 0.15 or later. Clients call /openai/v1/... as before.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: granite
  annotations:
    serving.kserve.io/deploymentMode: RawDeployment # "Standard" in newer releases
spec:
  predictor:
    terminationGracePeriodSeconds: 45
    model: # declare no ports here, or traffic goes around the proxy
      modelFormat: {name: huggingface}
      storageUri: hf://ibm-granite/granite-3.3-2b-instruct
      args: [--backend=vllm, --max_model_len=32768]
      lifecycle:
        preStop:
          sleep: {seconds: 30} # while the proxy drains
      resources:
        requests: {cpu: "4", memory: 16Gi}
        limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: 1}
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
    containers:
      - name: transformer-container # under any other name, traffic goes around the proxy
        image: admission-proxy:0.3.0
        args:
          - --upstream=http://localhost:8080
          - --port=8090
          - --tokenizer=/mnt/models
          - --max-model-len=32768
        ports:
          - {name: http, containerPort: 8090, protocol: TCP}
        startupProbe:
          httpGet: {path: /healthz, port: 8090}
          periodSeconds: 2
          failureThreshold: 60
        livenessProbe:
          httpGet: {path: /healthz, port: 8090}
          timeoutSeconds: 5
        readinessProbe:
          httpGet: {path: /readyz, port: 8090}
          periodSeconds: 2
          timeoutSeconds: 2
        lifecycle:
          preStop:
            sleep: {seconds: 5} # until the Service stops sending
        resources:
          requests: {cpu: 250m, memory: 512Mi}
          limits: {memory: 2Gi}
        securityContext:
          runAsNonRoot: true
          readOnlyRootFilesystem: true
          allowPrivilegeEscalation: false
          capabilities: {drop: [ALL]}
          seccompProfile: {type: RuntimeDefault}
---
# The model listens on the pod's address too. This leaves only the proxy's port open.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: granite
spec:
  podSelector:
    matchLabels: {serving.kserve.io/inferenceservice: granite}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: 8090, protocol: TCP}
