from onceward.cli.decisions import answer_command

command = answer_command("approve", "Approve the request that an action waits on.")
