#!/usr/bin/env bash
# Publish a Real4D dataset: upload_to_hf.sh ROOT REPO_ID [options]. It is `real4d upload`.
set -euo pipefail

if ! command -v real4d >/dev/null; then
    echo "This script needs the Real4D toolkit. In a clone of real4d-hf, run: pip install ." >&2
    exit 1
fi
exec real4d upload "$@"
