{{/* The pod of any server. Takes the chart's context as "root", and "role": both, catalog or data. */}}
{{- define "shardkeep.pod" -}}
{{- $values := .root.Values }}
{{- $isData := eq .role "data" }}
{{- $own := ternary $values.dataServers $values.server $isData }}
metadata:
  labels:
    {{- include "shardkeep.selector" .root | nindent 4 }}
    app.kubernetes.io/component: {{ ternary "data" "server" $isData }}
  {{- with $own.podAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  terminationGracePeriodSeconds: {{ add $values.shutdownSeconds 15 }}
  {{- include "shardkeep.podSettings" (dict "root" .root "own" $own) | trim | nindent 2 }}
  {{- if $isData }}
  # Two on one node would share its network card.
  topologySpreadConstraints:
    - topologyKey: kubernetes.io/hostname
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels:
          {{- include "shardkeep.selector" .root | nindent 10 }}
          app.kubernetes.io/component: data
  {{- end }}
  containers:
    - name: shardkeep
      {{- include "shardkeep.containerSettings" .root | trim | nindent 6 }}
      args:
        {{- include "shardkeep.args" (dict "root" .root "role" .role "own" $own) | trim | nindent 8 }}
      env:
        - name: POD_IP
          valueFrom: {fieldRef: {fieldPath: status.podIP}}
        {{- if $values.objectStore.caSecret }}
        - {name: AWS_CA_BUNDLE, value: /etc/shardkeep/object-store/ca.crt}
        {{- end }}
        {{- with $own.extraEnv }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with $values.objectStore.credentialsSecret }}
      envFrom:
        - secretRef: {name: {{ quote . }}}
      {{- end }}
      ports:
        - {name: grpc, containerPort: 7070}
        - {name: metrics, containerPort: 9070}
      # Both ports open before the catalog is rebuilt, so there is no need for a startup probe.
      readinessProbe:
        {{- if $isData }}
        # Once it has registered, so that a rollout of ones that cannot keeps the old ones.
        httpGet: {path: /ready, port: 9070}
        {{- else if $values.tls.secret }}
        # The kubelet's gRPC probe cannot speak TLS.
        tcpSocket: {port: 7070}
        {{- else }}
        grpc: {port: 7070}
        {{- end }}
        periodSeconds: 5
        timeoutSeconds: 5
      # Not a call: a catalog that another has replaced fails those, and a restart would take the
      # store back.
      livenessProbe:
        httpGet: {path: /metrics, port: 9070}
        periodSeconds: 20
        timeoutSeconds: 15
        failureThreshold: 6
      {{- $resources := deepCopy ($own.resources | default dict) }}
      {{- if $values.objectStore.url }}
      {{- /* So that the node has room for the cache, and for RocksDB beside it. */}}
      {{- $disk := dict "ephemeral-storage" (printf "%dMi" (add $own.diskCacheMiB 2048)) }}
      {{- $resources = merge $resources (dict "requests" $disk) }}
      {{- end }}
      resources: {{- toYaml $resources | nindent 8 }}
      {{- $secrets := include "shardkeep.secrets" . | fromYaml }}
      volumeMounts:
        - {name: data, mountPath: /data}
        {{- range $name, $_ := $secrets }}
        - {name: {{ $name }}, mountPath: /etc/shardkeep/{{ $name }}, readOnly: true}
        {{- end }}
  volumes:
    - name: data
      {{- if $values.objectStore.url }}
      emptyDir: {}
      {{- else }}
      persistentVolumeClaim:
        claimName: {{ $values.volume.existingClaim | default (include "shardkeep.name" .root) | quote }}
      {{- end }}
    {{- range $name, $secret := $secrets }}
    - name: {{ $name }}
      secret:
        secretName: {{ quote $secret.name }}
        defaultMode: 288  # 0440
        items:
          {{- range $secret.keys }}
          - {key: {{ . }}, path: {{ . }}}
          {{- end }}
    {{- end }}
{{- end }}

{{/* The Secrets that a role reads as files, by folder. A pod waits while a key is missing. */}}
{{- define "shardkeep.secrets" -}}
{{- $isData := eq .role "data" }}
{{- with .root.Values }}
{{- if .auth.secret }}
auth:
  name: {{ quote .auth.secret }}
  keys: [tokens, {{ if $isData }}data-server-token{{ end }}]
{{- end }}
{{- if .tls.secret }}
tls:
  name: {{ quote .tls.secret }}
  keys: [tls.crt, tls.key, {{ if or $isData .tls.requireClientCertificates }}ca.crt{{ end }}]
{{- end }}
{{- if .objectStore.caSecret }}
object-store:
  name: {{ quote .objectStore.caSecret }}
  keys: [ca.crt]
{{- end }}
{{- end }}
{{- end }}
