# Replicas that follow a bucket. Set the image, the URL and the sizes, and make the secret:
#   kubectl create secret generic embertier --from-literal=EMBERTIER_TOKEN=... \
#     --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: embertier
spec:
  serviceName: embertier
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: embertier}
  template:
    metadata:
      labels: {app: embertier}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: embertier:0.1.0
          args: [serve, "s3://bucket/model", --store-dir, /stores/model, --ram, 4GiB,
                 --host, 0.0.0.0, --port, "8000", --grpc-port, "8001"]
          envFrom:
            - secretRef: {name: embertier}
          env:
            - {name: AWS_REGION, value: us-east-1}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
          # The memory beyond --ram is for requests, indexes and the page cache.
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {cpu: "2", memory: 8Gi}
          startupProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            preStop:  # so that the service stops sending requests before the server drains
              exec: {command: [sleep, "5"]}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: stores, mountPath: /stores}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: scratch
          emptyDir: {sizeLimit: 64Mi}
  # Twice the model's size, since a new version arrives beside the old one. Use an SSD.
  volumeClaimTemplates:
    - metadata: {name: stores}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 200Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: embertier
spec:
  selector: {app: embertier}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc}
