"""The `yolo-deploy` command. One file a command: parse, call, print."""
