# The server cannot be asked for its warmup shapes, so both containers read them from one place.
apiVersion: v1
kind: ConfigMap
metadata:
  name: spyre-warmup
data:
  VLLM_SPYRE_WARMUP_PROMPT_LENS: "1024,2048"
  VLLM_SPYRE_WARMUP_NEW_TOKENS: "256,1024"
  VLLM_SPYRE_WARMUP_BATCH_SIZES: "4,1"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: spyre-model
spec:
  replicas: 1 # the proxy holds no state, so each replica has its own
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # a surge would wait for a spare card
  selector:
    matchLabels: {app: spyre-model}
  template:
    metadata:
      labels: {app: spyre-model}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "18092"}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 45
      containers:
        - name: proxy
          image: admission-proxy:0.3.0
          args: ["--upstream=http://127.0.0.1:8000"]
          envFrom:
            - configMapRef: {name: spyre-warmup}
          ports:
            - {name: http, containerPort: 18092, protocol: TCP}
          startupProbe:
            httpGet: {path: /healthz, port: 18092}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: 18092}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: 18092}
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            preStop:
              sleep: {seconds: 5} # until the Service stops sending
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
        - name: vllm
          image: vllm-spyre:1.10.0 # your build, with your Spyre runtime
          args: [--model=ibm-granite/granite-3.3-2b-instruct, --host=127.0.0.1, --port=8000]
          envFrom:
            - configMapRef: {name: spyre-warmup}
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {memory: 64Gi, ibm.com/spyre_pf: 1} # as your Spyre operator names the card
          lifecycle:
            preStop:
              sleep: {seconds: 30} # while the proxy drains
          securityContext:
            runAsNonRoot: true
            runAsUser: 10002
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          env: # the image has no such user, and vLLM keeps its caches at home
            - {name: HOME, value: /home/vllm}
            - {name: USER, value: vllm}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: home, mountPath: /home/vllm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
        - name: home
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: spyre-model
spec:
  selector: {app: spyre-model}
  ports:
    - {name: http, port: 80, targetPort: http}
