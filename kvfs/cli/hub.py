"""Models named hf:OWNER/REPO/FILE, or hf:OWNER/REPO@REVISION/FILE."""

from kvfs.engine.weights import split_names
from kvfs.errors import CannotStart, describe


def local_model(model: str) -> str:
    """Download a model if it is on the hub, with a progress bar, and return its path."""
    if not model.startswith("hf:"):
        return model
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import GatedRepoError

    parts = model.removeprefix("hf:").split("/", 2)
    if len(parts) != 3 or not all(parts):
        raise CannotStart(f"{model} names no file: write it as hf:OWNER/REPO/FILE")
    repository, _, revision = "/".join(parts[:2]).partition("@")
    try:
        paths = [
            hf_hub_download(repository, name, revision=revision or None)
            for name in split_names(parts[2])
        ]
    except GatedRepoError:
        raise CannotStart(
            f"{repository} is gated: accept its terms on huggingface.co, and set HF_TOKEN"
        ) from None
    except Exception as error:  # the hub's errors and its HTTP library's share no base
        raise CannotStart(
            f"cannot download {model} ({describe(error)[:200]}): check the name and the network"
        ) from None
    return str(paths[0])
