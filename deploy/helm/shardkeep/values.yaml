# docs/deploy.md has examples.

image:
  # Required. Build the Dockerfile and push it to a registry of yours.
  repository: ""
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# Give one of auth.secret, tls.requireClientCertificates and auth.insecure.
auth:
  # A Secret whose key `tokens` is the token file. With data servers it also needs
  # `data-server-token`: one of those tokens, with admin on '*'.
  secret: ""
  # Lets whoever can reach the pods read and delete every checkpoint.
  insecure: false

tls:
  # A Secret with `tls.crt` and `tls.key`, which all the servers share. It also needs `ca.crt` with
  # data servers or client certificates. The certificate must name SERVICE.NAMESPACE.svc.
  secret: ""
  # Data servers then show tls.crt to the catalog, so it must allow client authentication too.
  requireClientCertificates: false

# Holds the checkpoints, unless there is an object store. It outlives `helm uninstall`.
volume:
  size: 500Gi
  storageClass: ""
  # Use this claim and make none.
  existingClaim: ""

objectStore:
  # s3://BUCKET[/PREFIX] or gs://BUCKET[/PREFIX]. No two releases may have the same.
  url: ""
  # Empty for AWS.
  endpoint: ""
  region: ""
  # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. For a pod's or a node's role leave it
  # empty. A web identity or a workload identity needs serviceAccount.annotations.
  credentialsSecret: ""
  # A Secret whose `ca.crt` has the endpoint's authority, if that is a private one.
  caSecret: ""

serviceAccount:
  annotations: {}

service:
  # Data servers are reached at their pods' addresses, whatever this is.
  type: ClusterIP
  annotations: {}

serviceMonitor:
  # Needs the Prometheus Operator.
  enabled: false
  interval: 30s
  labels: {}

# How long a pod that is told to stop waits for saves under way.
shutdownSeconds: 25

# The one server, or the catalog if there are data servers.
server:
  # With an object store: the cache on the node's disk.
  diskCacheMiB: 8192
  resources:
    requests: {cpu: "2", memory: 4Gi}
    limits: {memory: 8Gi}
  # More flags, such as --cache-mib=4096.
  extraArgs: []
  extraEnv: []
  podAnnotations: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}

dataServers:
  # Any but 0 needs an object store.
  replicas: 0
  diskCacheMiB: 8192
  resources:
    requests: {cpu: "4", memory: 4Gi}
    limits: {memory: 8Gi}
  extraArgs: []
  extraEnv: []
  podAnnotations: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}

# The read-only gateway for from_pretrained and browsers, as the Service SERVICE-web. With
# tls.secret it serves HTTPS. That Secret then needs `ca.crt`, and must name this Service too.
web:
  enabled: false
  replicas: 1
  # Other names that it is reached by, such as an Ingress's.
  hosts: []
  resources:
    requests: {cpu: "1", memory: 512Mi}
    limits: {memory: 4Gi}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
