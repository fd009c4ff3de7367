from onceward.cli.decisions import answer_command

command = answer_command("deny", "Deny the request that an action waits on, which cancels it.")
