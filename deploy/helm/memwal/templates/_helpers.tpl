{{- define "memwal.name" -}}
{{ .Release.Name }}{{ if not (contains "memwal" .Release.Name) }}-memwal{{ end }}
{{- end }}

{{- define "memwal.selector" -}}
app.kubernetes.io/name: memwal
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "memwal.metadata" -}}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "memwal.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service | quote }}
{{- end }}

{{/* Kubernetes would expand $(NAME) in an argument or a variable. */}}
{{- define "memwal.literal" -}}
{{ . | replace "$" "$$" | quote }}
{{- end }}
