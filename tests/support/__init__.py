from pathlib import Path

FIXTURES = Path(__file__).parent.parent / "fixtures"
SMOL_BASE, SMOL_CHAT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"


def is_served(repository):
    """Ask the Hub's own client, so that a fault of ours cannot pass for a missing model."""
    import huggingface_hub as hub

    try:
        hub.model_info(repository)
        for name in ("config.json", "tokenizer.json", "model.safetensors"):
            hub.get_hf_file_metadata(hub.hf_hub_url(repository, name))
    except hub.errors.HfHubHTTPError as error:
        if error.response.status_code in (403, 404):
            return False
        raise
    return True
