"""An MCP server on standard input and output, with one tool that tells a door's code."""

import json
import sys

TOOL = {
    "name": "door_code",
    "description": "Gives the code that opens a door.",
    "inputSchema": {
        "type": "object",
        "properties": {"door": {"type": "string"}},
        "required": ["door"],
    },
    "annotations": {"readOnlyHint": True},
}


def answer(method, params):
    match method:
        case "initialize":
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "doors", "version": "1"}}
            return {"result": {"protocolVersion": params["protocolVersion"]} | about}
        case "tools/list":
            return {"result": {"tools": [TOOL]}}
        case "tools/call":
            text = f"The {params['arguments']['door']} door opens with 4711."
            return {"result": {"content": [{"type": "text", "text": text}]}}
    return {"error": {"code": -32601, "message": "No such method."}}


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:  # The others are notifications, which get no answer.
            reply = answer(request["method"], request.get("params"))
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | reply), flush=True)
