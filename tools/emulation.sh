# What the set-ups for Arm and Windows share. They write only in $home, their first argument.
set -euo pipefail

fail() {
    echo "$0: $1" >&2
    exit 1
}

# need PROGRAM ADVICE
need() {
    command -v "$1" >/dev/null || fail "$1 is not on the PATH. $2"
}

need apt-get "The emulators come from Debian's packages, so run this on Debian"
source=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
home=$(realpath --canonicalize-missing "${1:?usage: $0 FOLDER}")
host=$(dpkg --print-architecture)
mkdir -p "$home"/{apt/lists/partial,apt/archives/partial,bin}

# apt ARCHITECTURE ARGUMENT...: apt-get with the system's sources, and with a state of its own in
# which nothing is installed.
apt() {
    touch "$home/apt/status"
    (cd "$home/apt/archives" && apt-get -qq --yes -o Acquire::Retries=3 -o Acquire::Languages=none \
        -o APT::Architecture="$1" -o APT::Architectures="$1" -o APT::Sandbox::User="$(id -un)" \
        -o APT::Get::List-Cleanup=false -o Dir::State="$home/apt" -o Dir::Cache="$home/apt" \
        -o Dir::State::status="$home/apt/status" "${@:2}")
}

# unpack FOLDER: moves the packages that apt has downloaded into it.
unpack() {
    for package in "$home"/apt/archives/*.deb; do
        dpkg-deb --extract "$package" "$1"
        rm "$package"
    done
}

# install_wheels FOLDER PYTHON-VERSION PLATFORM...: pullback's dependencies, and those of the tests.
install_wheels() {
    local platforms=("${@:3}")
    "${PYTHON:-python3}" -m pip install --quiet --root-user-action=ignore --no-warn-conflicts \
        --no-compile --upgrade --target "$1" --only-binary=:all: --python-version "$2" \
        "${platforms[@]/#/--platform=}" -r "$source/requirements/emulated.txt" "$source"
    rm -r "$1/pullback"  # the tests use the source
}
