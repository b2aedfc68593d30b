# Two prefill and two decode servers behind vllm-router. docs/disaggregation.md says what to adapt.
#   kubectl create secret generic monoserve \
#     --from-literal VLLM_API_KEY=$(openssl rand -hex 16) --from-literal MONOSERVE_ADMIN_KEY=$(openssl rand -hex 16)
#   kubectl apply -f deploy/kubernetes.yaml
---
apiVersion: v1
kind: Service
metadata: {name: prefill}
spec:
  clusterIP: None
  selector: {app: monoserve, role: prefill}
  ports: [{name: http, port: 8000}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: prefill}
spec:
  serviceName: prefill
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: monoserve, role: prefill}
  template:
    metadata:
      labels: {app: monoserve, role: prefill}
    spec:
      terminationGracePeriodSeconds: 40
      securityContext: {fsGroup: 10001}
      containers:
        - name: server
          image: monoserve
          args: [Qwen/Qwen3-8B, --kv-role, producer]
          envFrom: [{secretRef: {name: monoserve}}]
          resources:
            limits: {nvidia.com/gpu: 1}
          startupProbe: {httpGet: {path: /health, port: 8000}, periodSeconds: 5, failureThreshold: 720}
          livenessProbe: {httpGet: {path: /health, port: 8000}, timeoutSeconds: 10}
          volumeMounts: [{name: cache, mountPath: /cache}]
  volumeClaimTemplates:
    - metadata: {name: cache}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
---
apiVersion: v1
kind: Service
metadata: {name: decode}
spec:
  clusterIP: None
  selector: {app: monoserve, role: decode}
  ports: [{name: http, port: 8000}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: decode}
spec:
  serviceName: decode
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: monoserve, role: decode}
  template:
    metadata:
      labels: {app: monoserve, role: decode}
    spec:
      terminationGracePeriodSeconds: 40
      securityContext: {fsGroup: 10001}
      containers:
        - name: server
          image: monoserve
          args: [Qwen/Qwen3-8B, --kv-role, consumer, --kv-peers, 10.0.0.0/8] # the network of the pods
          envFrom: [{secretRef: {name: monoserve}}]
          resources:
            limits: {nvidia.com/gpu: 1}
          startupProbe: {httpGet: {path: /health, port: 8000}, periodSeconds: 5, failureThreshold: 720}
          livenessProbe: {httpGet: {path: /health, port: 8000}, timeoutSeconds: 10}
          volumeMounts: [{name: cache, mountPath: /cache}]
  volumeClaimTemplates:
    - metadata: {name: cache}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
---
apiVersion: v1
kind: Service
metadata: {name: monoserve}
spec:
  selector: {app: monoserve-router}
  ports: [{name: http, port: 80, targetPort: 30000}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: router}
spec:
  replicas: 1
  selector:
    matchLabels: {app: monoserve-router}
  template:
    metadata:
      labels: {app: monoserve-router}
    spec:
      containers:
        - name: router
          image: python:3.12-slim
          command: [sh, -c, 'pip install vllm-router==0.1.17 && exec vllm-router "$@"', router]
          args:
            - --vllm-pd-disaggregation
            - --prefill=http://prefill-0.prefill:8000
            - --prefill=http://prefill-1.prefill:8000
            - --decode=http://decode-0.decode:8000
            - --decode=http://decode-1.decode:8000
            - --policy=power_of_two
            - --worker-startup-check-interval=2
            - --worker-startup-timeout-secs=3600
            - --health-check-interval-secs=5
            - --host=0.0.0.0
          env:
            - name: OPENAI_API_KEY # the router presents this to the servers
              valueFrom: {secretKeyRef: {name: monoserve, key: VLLM_API_KEY}}
          readinessProbe: {httpGet: {path: /readiness, port: 30000}}
---
# NIXL's ports have no key, so only the fleet itself may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: monoserve}
spec:
  podSelector:
    matchLabels: {app: monoserve}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {app: monoserve}}}]
    - ports: [{port: 8000}]
---
# The router takes no key and presents the servers' own, so only pods that are labelled as clients may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: router}
spec:
  podSelector:
    matchLabels: {app: monoserve-router}
  policyTypes: [Ingress]
  ingress:
    - from: [{namespaceSelector: {}, podSelector: {matchLabels: {monoserve-client: "true"}}}]
