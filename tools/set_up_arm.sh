#!/usr/bin/env bash
# Makes FOLDER/bin/python, which runs Debian's Python for 64-bit Arm under qemu.
. "$(dirname "$0")/emulation.sh"

apt "$host" update
apt "$host" download qemu-user-static
unpack "$home/qemu"
apt arm64 update
apt arm64 install --download-only --no-install-recommends python3 libstdc++6
unpack "$home/root"
rm -r "$home/apt"

version=$(readlink "$home/root/usr/bin/python3")
install_wheels "$home/site" "${version#python}" manylinux{2014,_2_{24,26,27,28,34}}_aarch64

# With -0, this script is sys.executable, so the tests can start other processes. Bytecode is always
# cached, since compiling it under qemu is slow.
cat >"$home/bin/python" <<EOF
#!/bin/sh
export PYTHONDONTWRITEBYTECODE= PYTHONPYCACHEPREFIX="$home/bytecode"
export PYTHONHOME="$home/root/usr" PYTHONPATH="$source/src:$home/site\${PYTHONPATH:+:\$PYTHONPATH}"
exec "$home/qemu/usr/bin/qemu-aarch64-static" -cpu "\${QEMU_CPU:-neoverse-n1}" -L "$home/root" \\
    -0 "$home/bin/python" "$home/root/usr/bin/python3" "\$@"
EOF
chmod +x "$home/bin/python"
