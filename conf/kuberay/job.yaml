# One run on a cluster that KubeRay makes for it and then removes. This file has not been run.
# It needs KubeRay 1.6 or later. rayVersion must be that of the Ray in the image.
# The image needs tokenstorm installed, its conf/ at /conf, and credentials for the bucket.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: tokenstorm
spec:
  entrypoint: >-
    tokenstorm run /conf/chat.yaml target.url=http://llm:8000 load.rate=500 cluster.clients=8
    'output.dir=s3://my-bucket/runs/{date}-{time}'
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token} # KubeRay makes the token, and gives it to every pod
    headGroupSpec:
      rayStartParams: {num-cpus: "0"} # the head is the driver's alone
      template:
        spec:
          containers:
            - name: head
              image: my-registry/tokenstorm:latest
              resources: {limits: {cpu: "2", memory: 8Gi}}
    workerGroupSpecs:
      - groupName: clients
        replicas: 2
        rayStartParams: {num-cpus: "4"} # one fewer than the limit, since throttling is send lag
        template:
          spec:
            containers:
              - name: worker
                image: my-registry/tokenstorm:latest
                resources: {limits: {cpu: "5", memory: 8Gi}}
