# Only for a watcher that holds pods, with mode = "apply" under [feedback]. Kubernetes 1.30 or later.
#
# A role cannot narrow `patch` to the gates, so a policy refuses the watcher any other change, such as a pod's image.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: joulebook-gate-only}
spec:
  matchConstraints:
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods]}]
  matchConditions:
    - {name: watcher, expression: "request.userInfo.username == 'system:serviceaccount:joulebook:watcher'"}
  variables:
    - {name: parts, expression: "[[object.spec, oldObject.spec], [object.metadata, oldObject.metadata]]"}
    - {name: free, expression: "['schedulingGates', 'generation', 'managedFields']"}
  validations:
    - expression: >-
        variables.parts.all(pair, pair.all(side, side.all(key,
        key in variables.free || (key in pair[0] && key in pair[1] && pair[0][key] == pair[1][key]))))
        && oldObject.spec.?schedulingGates.orValue([]).all(gate,
        gate.name == 'joulebook/admission' || gate in object.spec.?schedulingGates.orValue([]))
      message: joulebook's watcher may only lift its own gate
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: joulebook-gate-only}
spec: {policyName: joulebook-gate-only, validationActions: [Deny]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: joulebook-gate}
rules: [{apiGroups: [""], resources: [pods], verbs: [patch]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: joulebook-gate}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: joulebook-gate}
subjects: [{kind: ServiceAccount, name: watcher, namespace: joulebook}]
---
# In a namespace labelled joulebook/gated=true, a pod must be created with joulebook's gate, and only the watcher or a
# cluster administrator can lift it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: joulebook-gate}
spec:
  matchConstraints:
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [pods]}]
  matchConditions:
    - name: not-a-keeper
      expression: >-
        request.userInfo.username != 'system:serviceaccount:joulebook:watcher'
        && !('system:masters' in request.userInfo.groups)
  variables:
    - name: isGated
      expression: object.spec.?schedulingGates.orValue([]).exists(gate, gate.name == 'joulebook/admission')
    - name: wasLetIn
      expression: >-
        oldObject != null
        && !oldObject.spec.?schedulingGates.orValue([]).exists(gate, gate.name == 'joulebook/admission')
  validations:
    - expression: variables.isGated || variables.wasLetIn
      message: "a pod here needs schedulingGates: [{name: joulebook/admission}], which joulebook lifts"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: joulebook-gate}
spec:
  policyName: joulebook-gate
  validationActions: [Deny]
  matchResources: {namespaceSelector: {matchLabels: {joulebook/gated: "true"}}}
