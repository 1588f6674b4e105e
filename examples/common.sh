# Sourced by each run.sh: changes to the output directory, and stops background jobs on exit.
set -euo pipefail
example=$(cd "$(dirname "$0")" && pwd)
mkdir -p "${1:?Pass a new output directory.}"
cd "$1"
export OMP_NUM_THREADS=1 # several processes share this machine
trap 'kill $(jobs -p) 2>/dev/null || true' EXIT

wait_for_jobs() {
  for job in $(jobs -p | sort -rn); do wait "$job"; done
}

# Runs the federation in ./coordinator to its end, and exports its model. The arguments go to
# `fedwarden train` at each of $sites, with {site} replaced by the site's name.
run_federation() {
  fedwarden serve -d coordinator &
  for site in $sites; do
    token=$(fedwarden invite -d coordinator "$site")
    fedwarden train -d "$site" --join "$token" "${@//\{site\}/$site}" &
  done
  wait_for_jobs
  fedwarden export -d coordinator model.safetensors
}
