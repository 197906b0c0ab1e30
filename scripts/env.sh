# Sourced by the other scripts, with the arguments of scripts/setup: sets up, and enters the environment.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
"$root/scripts/setup" "$1"
VKCORE_VENV=$(cd "${VKCORE_VENV:-$root/.venv}" && pwd)
export VKCORE_VENV PATH="$VKCORE_VENV/bin:$PATH"
