# The watcher, with the rights to read and advise. It needs the secret `watcher-tls` and the config map `watcher-cert`:
# docs/managers.md#installing-in-kubernetes has the steps.
apiVersion: v1
kind: Namespace
metadata:
  name: joulebook
  labels: {pod-security.kubernetes.io/enforce: privileged}  # The collectors read the host's /sys and /proc.
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: watcher, namespace: joulebook}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: joulebook-watcher}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [nodes, namespaces], verbs: [list]}
  # This only asks whose a token is, which tells the watcher a collector's node. It stores nothing.
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: joulebook-watcher}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: joulebook-watcher}
subjects: [{kind: ServiceAccount, name: watcher, namespace: joulebook}]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: joulebook, namespace: joulebook}
data:
  config.toml: |
    [manager]
    kind = "kubernetes"

    [managers.kubernetes]
    collector_account = "joulebook:collector"

    [store]
    db = "/var/lib/joulebook/joulebook.db"

    [watcher]
    url = "https://watcher.joulebook:9741"
    tls_cert_file = "/cert/tls.crt"
    tls_key_file = "/key/tls.key"
    ca_file = "/cert/tls.crt"
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: joulebook, namespace: joulebook}
spec:
  accessModes: [ReadWriteOnce]  # Use block storage: SQLite is not safe on a network file system.
  resources: {requests: {storage: 50Gi}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: watcher, namespace: joulebook}
spec:
  replicas: 1  # More need PostgreSQL.
  strategy: {type: Recreate}
  selector: {matchLabels: {app: joulebook-watcher}}
  template:
    metadata: {labels: {app: joulebook-watcher}}
    spec:
      serviceAccountName: watcher
      securityContext:
        runAsNonRoot: true
        runAsUser: 9741
        runAsGroup: 9741
        fsGroup: 9741
        fsGroupChangePolicy: OnRootMismatch  # Otherwise each start would open the database to the group.
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: watcher
          image: joulebook
          args: [serve, --listen, "0.0.0.0:9741"]
          ports: [{name: https, containerPort: 9741}]
          readinessProbe: {httpGet: {path: /healthz, port: https, scheme: HTTPS}}
          resources: {requests: {cpu: 500m, memory: 512Mi}}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: settings, mountPath: /etc/joulebook}
            - {name: cert, mountPath: /cert}
            - {name: key, mountPath: /key}
            - {name: data, mountPath: /var/lib/joulebook}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - {name: settings, configMap: {name: joulebook}}
        - {name: cert, configMap: {name: watcher-cert}}
        - {name: key, secret: {secretName: watcher-tls, defaultMode: 0440}}
        - {name: data, persistentVolumeClaim: {claimName: joulebook}}
        - {name: scratch, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata: {name: watcher, namespace: joulebook}
spec:
  selector: {app: joulebook-watcher}
  ports: [{name: https, port: 9741}]
