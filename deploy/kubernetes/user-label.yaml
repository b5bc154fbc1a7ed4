# The label `user` of a pod, or of a workload's pods, must name whoever writes it. With this in place, set
# labels_enforced = true under [manager]. A label cannot hold @ or :, so alice@example.org writes alice.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: joulebook-user-label}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [pods, pods/status, replicationcontrollers]}
      - {apiGroups: [batch], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [jobs, cronjobs]}
      - apiGroups: [apps]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [deployments, replicasets, statefulsets, daemonsets]
  matchConditions:
    # Kubernetes' own controllers copy a template that has been checked. Add another only if it checks the label too.
    - name: not-trusted
      expression: >-
        !request.userInfo.groups.exists(group, group in ['system:masters', 'system:serviceaccounts:kube-system'])
        && request.userInfo.username != 'system:kube-controller-manager'
  variables:
    - {name: domain, expression: "'@example.org'"}  # what your users' names end in, if anything
    - name: pods  # the new and the old, each as a pod or as a template of pods
      expression: >-
        [object, oldObject].filter(one, one != null).map(one, request.kind.kind == 'Pod' ? one
        : request.kind.kind == 'CronJob' ? one.spec.jobTemplate.spec.template : one.spec.template)
    - {name: users, expression: "variables.pods.map(one, one.?metadata.?labels.?user.orValue(''))"}
    - name: isAsItWas
      expression: >-
        size(variables.pods) == 2 && variables.users[0] == variables.users[1]
        && (request.kind.kind == 'Pod' || variables.pods[0] == variables.pods[1])
  validations:
    - expression: >-
        variables.isAsItWas
        || variables.users.all(user,
        user == '' || request.userInfo.username == user || request.userInfo.username == user + variables.domain)
      message: the label user must be your own name
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: joulebook-user-label}
spec: {policyName: joulebook-user-label, validationActions: [Deny]}
