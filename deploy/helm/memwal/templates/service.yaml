apiVersion: v1
kind: Service
metadata:
  name: {{ include "memwal.name" . | quote }}
  {{- include "memwal.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "memwal.selector" . | nindent 4 }}
    app.kubernetes.io/component: writer
  ports:
    - {name: {{ if (.Values.tls).existingSecret }}https{{ else }}http{{ end }}, port: 8470, targetPort: http}
