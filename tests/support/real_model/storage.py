"""Where the downloaded server and the converted weights are kept."""

from pathlib import Path

MODEL_DIR = Path(__file__).resolve().parents[3] / ".model"
