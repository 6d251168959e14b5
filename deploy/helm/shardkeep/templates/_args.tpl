{{/* A server's command line. Takes "root", "role", and that role's values as "own". */}}
{{- define "shardkeep.args" -}}
{{- $values := .root.Values }}
- --role={{ .role }}
- --data-dir=/data
- --listen=0.0.0.0:7070
- --metrics-listen=0.0.0.0:9070
- --shutdown-seconds={{ int $values.shutdownSeconds }}
- --log-json
{{- if $values.auth.secret }}
- --token-file=/etc/shardkeep/auth/tokens
{{- end }}
{{- if $values.auth.insecure }}
- --insecure
{{- end }}
{{- if $values.tls.secret }}
- --tls-cert=/etc/shardkeep/tls/tls.crt
- --tls-key=/etc/shardkeep/tls/tls.key
{{- end }}
{{- if $values.tls.requireClientCertificates }}
- --tls-client-ca=/etc/shardkeep/tls/ca.crt
{{- end }}
{{- if $values.objectStore.url }}
- {{ print "--object-store=" $values.objectStore.url | quote }}
- --disk-cache-mib={{ int .own.diskCacheMiB }}
{{- end }}
{{- with $values.objectStore.endpoint }}
- {{ print "--s3-endpoint=" . | quote }}
{{- end }}
{{- with $values.objectStore.region }}
- {{ print "--s3-region=" . | quote }}
{{- end }}
{{- if eq .role "data" }}
- --advertise=$(POD_IP):7070
- --catalog={{ include "shardkeep.address" .root }}
{{- if $values.auth.secret }}
- --catalog-token-file=/etc/shardkeep/auth/data-server-token
{{- end }}
{{- if $values.tls.secret }}
- --catalog-tls-ca=/etc/shardkeep/tls/ca.crt
{{- end }}
{{- end }}
{{- range .own.extraArgs }}
- {{ quote . }}
{{- end }}
{{- end }}
