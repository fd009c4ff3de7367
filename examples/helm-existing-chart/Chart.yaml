# A chart that a team already has, with Onceward added. Run `helm dependency update` first.
apiVersion: v2
name: support-agent
version: 1.0.0
dependencies:
  - name: onceward
    version: 0.2.0
    repository: file://../../helm/onceward
