"""The files of OpenVINO Model Server (OVMS): read, and written."""
