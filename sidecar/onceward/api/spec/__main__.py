"""`python -m onceward.api.spec FOLDER` writes the files."""

import sys
from pathlib import Path

from onceward.api.spec import files

if __name__ == "__main__":
    (folder,) = sys.argv[1:]
    for name, text in files().items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
