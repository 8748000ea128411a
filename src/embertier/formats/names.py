"""Stored names that several parts go by, some of which must not need PyTorch or Kafka."""

CHECKPOINT, WEIGHTS = "checkpoint.json", "checkpoint.safetensors"  # files of a commit
SUBSCRIBER = "subscriber.json"
CLICK_MODEL = "dlrm"  # in a commit's meta


def hps_topic(model: str, table: str) -> str:
    return f"hps_et.{model}.{table}"
