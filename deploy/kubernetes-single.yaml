# One server on one GPU, for Kubernetes 1.30 or later. docs/container.md says what to adapt.
#   kubectl create secret generic monoserve \
#     --from-literal VLLM_API_KEY=$(openssl rand -hex 16) --from-literal MONOSERVE_ADMIN_KEY=$(openssl rand -hex 16)
#   kubectl apply -f deploy/kubernetes-single.yaml
---
apiVersion: v1
kind: Service
metadata: {name: monoserve}
spec:
  selector: {app: monoserve}
  ports: [{name: http, port: 80, targetPort: 8000}]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: monoserve-cache}
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 50Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: monoserve}
spec:
  replicas: 1
  strategy: {type: Recreate} # a new pod needs the old one's GPU and volume
  progressDeadlineSeconds: 3600
  selector:
    matchLabels: {app: monoserve}
  template:
    metadata:
      labels: {app: monoserve}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      terminationGracePeriodSeconds: 45
      automountServiceAccountToken: false
      securityContext: {fsGroup: 10001, runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: server
          image: monoserve
          args: [Qwen/Qwen3-8B, --log-format, json]
          envFrom: [{secretRef: {name: monoserve}}]
          ports: [{name: http, containerPort: 8000}]
          resources:
            requests: {cpu: 4, memory: 16Gi}
            limits: {nvidia.com/gpu: 1}
          securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          startupProbe: {httpGet: {path: /health, port: 8000}, periodSeconds: 5, failureThreshold: 720}
          livenessProbe: {httpGet: {path: /health, port: 8000}, timeoutSeconds: 10}
          # With /health_generate, a sleeping server would leave the Service, and no call through it could wake it.
          readinessProbe: {httpGet: {path: /health, port: 8000}, timeoutSeconds: 10}
          lifecycle:
            preStop: {sleep: {seconds: 5}} # SIGTERM closes the port, so the pod must leave the Service first
          volumeMounts: [{name: cache, mountPath: /cache}, {name: tmp, mountPath: /tmp}]
      volumes:
        - {name: cache, persistentVolumeClaim: {claimName: monoserve-cache}}
        - {name: tmp, emptyDir: {}}
