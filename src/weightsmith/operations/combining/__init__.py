"""Several LoRAs as one, without their base."""
