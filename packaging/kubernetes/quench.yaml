# On each node, this stops the processes of pods that Kubernetes no longer has.
# Set the image to the one that you have built from the Dockerfile here.
apiVersion: v1
kind: ServiceAccount
metadata: {name: quench, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: quench}
rules:
  # A pod has ended only if it is missing from a whole list of this node's.
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  # The node's boot id proves that the list is this machine's.
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: quench}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: quench}
subjects:
  - {kind: ServiceAccount, name: quench, namespace: kube-system}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: quench, namespace: kube-system}
spec:
  selector:
    matchLabels: {app: quench}
  template:
    metadata:
      labels: {app: quench}
    spec:
      serviceAccountName: quench
      hostPID: true
      tolerations:
        - operator: Exists
      # Uncomment this where NVIDIA's runtime is not the default. Without nvidia-smi, GPU memory is not verified.
      # runtimeClassName: nvidia
      containers:
        - name: quench
          image: quench:latest
          command: [quench, watch, --only, pod]
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          securityContext: {privileged: true}
          resources:
            requests: {cpu: 10m, memory: 32Mi}
