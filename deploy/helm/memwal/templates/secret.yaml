{{- $cluster := .Values.clusterSecret }}
{{- $s3 := .Values.s3 }}
{{- $auth := .Values.auth | default dict }}
{{- if eq (empty $cluster.value) (empty $cluster.existingSecret) }}
  {{- fail "set exactly one of clusterSecret.value and clusterSecret.existingSecret" }}
{{- end }}
{{- if and $cluster.value (lt (len $cluster.value) 16) }}
  {{- fail "clusterSecret.value must have at least 16 characters" }}
{{- end }}
{{- if ne 1 (list $auth.token $auth.existingSecret $auth.disabled | compact | len) }}
  {{- fail "set exactly one of auth.token, auth.existingSecret and, to let in every client, auth.disabled=true" }}
{{- end }}
{{- if and $auth.token (not (regexMatch "^[!-~]{16,}$" $auth.token)) }}
  {{- fail "auth.token must be at least 16 visible ASCII characters" }}
{{- end }}
{{- if ne (empty $s3.accessKeyId) (empty $s3.secretAccessKey) }}
  {{- fail "set both s3.accessKeyId and s3.secretAccessKey, or neither" }}
{{- end }}
{{- if and $s3.accessKeyId $s3.existingSecret }}
  {{- fail "set s3.accessKeyId or s3.existingSecret, not both" }}
{{- end }}
{{- if or $cluster.value $auth.token $s3.accessKeyId }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "memwal.name" . | quote }}
  {{- include "memwal.metadata" . | nindent 2 }}
data:
  {{- with $cluster.value }}
  MEMWAL_CLUSTER_SECRET: {{ b64enc . | quote }}
  {{- end }}
  {{- with $auth.token }}
  MEMWAL_TOKEN: {{ b64enc . | quote }}
  {{- end }}
  {{- if $s3.accessKeyId }}
  AWS_ACCESS_KEY_ID: {{ b64enc $s3.accessKeyId | quote }}
  AWS_SECRET_ACCESS_KEY: {{ b64enc $s3.secretAccessKey | quote }}
  {{- end }}
{{- end }}
