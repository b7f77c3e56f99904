"""Names that get special treatment in a workspace: caches, installed packages and credentials."""

from collections.abc import Container

CACHES = ("__pycache__", ".pytest_cache")  # running a test writes these beside it
# In the home folder. The sandbox hides them, and the file history leaves them out.
CREDENTIALS = """
    .ssh .gnupg .aws .azure .kube .docker .globus .netrc .git-credentials .pgpass .my.cnf .pypirc
    .npmrc .s3cfg .boto .vault-token .password-store .mozilla .config/gcloud .config/gh
    .config/git/credentials .config/rclone .config/google-chrome .config/chromium
    .local/share/keyrings .cache/huggingface/token .cache/huggingface/stored_tokens
    .huggingface .kaggle .cargo/credentials.toml .terraform.d/credentials.tfrc.json
""".split()


def is_environment(folder: str, names: Container[str]) -> bool:
    """Whether a folder that holds these names is one of installed packages."""
    is_for_node = folder.rpartition("/")[2] == "node_modules"
    return is_for_node or "pyvenv.cfg" in names or "conda-meta" in names
