"""The CRM sync breaks while an agent plans three follow-ups. Run: python examples/crm/run.py"""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from crm import Crm

CONTACTS = ("acme", "globex", "initech")


def main() -> None:
    with Crm() as crm, TemporaryDirectory() as folder:
        settings = [
            *("--embedded", "--data-dir", folder, "--log-level", "error"),
            *("--handlers", str(Path(__file__).with_name("followup.py"))),
            *("--plugins", json.dumps({"crm": {"url": crm.url}})),
        ]

        def onceward(*arguments: str, events: str = "") -> str:
            command = [sys.executable, "-m", "onceward", *arguments, *settings]
            return subprocess.check_output(command, input=events, text=True, timeout=120)

        onceward("run", "--input", "-")  # The first start records the handlers' types.
        print("The sync breaks, and globex replies. The agent cannot see that.")
        crm.syncing = False
        crm.reply("globex", at=100)
        repair = ("--repair", "crm.backfill", "--repair-data", '{"since": 0}')
        print(onceward("incident", "open", "crm", "sync-1", "--why", "the sync is down", *repair))

        proposals = [{"contact": it, "campaign": "renewal", "replies_seen": 0} for it in CONTACTS]
        events = "\n".join(json.dumps({"type": "crm.followup", "data": it}) for it in proposals)
        print("Receipts:")
        for line in onceward("run", "--input", "-", events=events).splitlines():
            receipt = json.loads(line)["data"]
            action = receipt["action"]
            name = f"{action['type']:<13} {action['scope']:<8}"
            print(f"  {name} {receipt['state']} {receipt['reason']}")

        print("\nThe CRM's own ledger:")
        for entry in crm.ledger:
            print(f"  {entry['kind']:<10} {entry['key']} {entry.get('contact', '')}")

        print("\nWhy acme's follow-up was allowed:")
        print(onceward("show", "--type", "crm.followup", "--key", "renewal", "--scope", "acme"))


if __name__ == "__main__":
    main()
