"""Names that get special treatment in a workspace: caches and credentials."""

CACHES = ("__pycache__", ".pytest_cache")  # running a test writes these beside it
# In the home folder. The sandbox hides them, and the file history leaves them out.
CREDENTIALS = """
    .ssh .gnupg .aws .azure .kube .docker .globus .netrc .git-credentials .pgpass .my.cnf .pypirc
    .npmrc .s3cfg .boto .vault-token .password-store .mozilla .config/gcloud .config/gh
    .config/git/credentials .config/rclone .config/google-chrome .config/chromium
    .local/share/keyrings .cache/huggingface/token .cache/huggingface/stored_tokens
    .huggingface .kaggle .cargo/credentials.toml .terraform.d/credentials.tfrc.json
""".split()
