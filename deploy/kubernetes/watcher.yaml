# The watcher, and the rights that it needs. docs/managers.md#installing-in-kubernetes has the steps.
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
  # For lifting gates. Leave it out where joulebook only advises: it also allows changing a pod's image.
  - {apiGroups: [""], resources: [pods], verbs: [patch]}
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

    [store]
    db = "/var/lib/joulebook/joulebook.db"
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
        {runAsNonRoot: true, runAsUser: 9741, runAsGroup: 9741, fsGroup: 9741, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: watcher
          image: joulebook
          args: [serve, --listen, "0.0.0.0:9741"]
          ports: [{name: http, containerPort: 9741}]
          readinessProbe: {httpGet: {path: /healthz, port: http}}
          resources: {requests: {cpu: 500m, memory: 512Mi}}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: settings, mountPath: /etc/joulebook}
            - {name: data, mountPath: /var/lib/joulebook}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - {name: settings, configMap: {name: joulebook}}
        - {name: data, persistentVolumeClaim: {claimName: joulebook}}
        - {name: scratch, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata: {name: watcher, namespace: joulebook}
spec:
  selector: {app: joulebook-watcher}
  ports: [{name: http, port: 9741}]
