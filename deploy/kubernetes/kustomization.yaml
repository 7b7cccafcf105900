# docs/deployment.md has the steps, and says how to make the Secret that these need.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kvferry
resources:
  - master.yaml
  - node.yaml
images:
  # Set newName to where you have pushed the image.
  - name: kvferry
    newTag: 0.1.0
# For RDMA:
# patches:
#   - path: rdma.yaml
