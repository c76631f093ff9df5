# Submits the nightly sweep to a standing KubeRay cluster named "load". This file has not been run.
# A retry on the same night resumes the sweep.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: tokenstorm-nightly
spec:
  schedule: "0 2 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: submit
              image: my-registry/tokenstorm:latest
              env:
                - name: RAY_AUTH_TOKEN
                  valueFrom: {secretKeyRef: {name: load, key: auth_token, optional: true}}
              command: [ray, job, submit, --address=http://load-head-svc:8265, --]
              args:
                - tokenstorm
                - sweep
                - /conf/nightly.yaml
                - target.url=http://llm:8000
                - output.dir=s3://my-bucket/nightly/{night}
