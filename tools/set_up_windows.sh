#!/usr/bin/env bash
# Makes FOLDER/bin/python, which runs conda-forge's Python for Windows under Debian's Wine.
. "$(dirname "$0")/emulation.sh"
[[ $host == amd64 ]] || fail "Wine needs an x86-64 host, and this is $host"
need micromamba "It installs Python for Windows. See docs/platforms.md"
need ld "Install binutils"
version=3.11
wine=$home/wine/usr/lib/wine
libraries=$home/wine/usr/lib/x86_64-linux-gnu
dlls=$libraries/wine/x86_64-windows

micromamba create --quiet --yes --no-rc --root-prefix "$home/mamba" --prefix "$home/python" \
    --override-channels --channel conda-forge --platform win-64 --always-copy "python=$version"
install_wheels "$home/python/Lib/site-packages" "$version" win_amd64
realpath --relative-to "$home/python/Lib/site-packages" "$source/src" \
    >"$home/python/Lib/site-packages/pullback.pth"

apt "$host" update
apt "$host" download wine64 libwine libunwind8 libz-mingw-w64
unpack "$home/wine"
cp "$home/wine/usr/x86_64-w64-mingw32/lib/zlib1.dll" "$dlls"
ln --force "$wine/wineserver64" "$wine/wineserver"  # in place of a script with absolute paths
rm -r "$home/apt" "$home/mamba"

# Rust, and so safetensors, takes random bytes from a library that Wine 8 lacks.
if [[ ! -e $dlls/bcryptprimitives.dll ]]; then
    printf 'EXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$home/random.def"
    ld -m i386pep --shared --entry 0 "$home/random.def" -o "$home/python/bcryptprimitives.dll"
fi

# Microsoft's C library comes with this Python, so Wine's is not used. Nor are .NET and a browser.
# Under Wine 8, Python cannot start if a standard stream is a regular file: hence the pipe.
cat >"$home/bin/python" <<EOF
#!/usr/bin/env bash
set -o pipefail
export WINEPREFIX="$home/prefix" WINEDEBUG=-all
export WINEDLLOVERRIDES="ucrtbase=n,b;mscoree,mshtml,winemenubuilder.exe,winedbg.exe="
export LD_LIBRARY_PATH="$libraries"
"$wine/wine64" "$home/python/python.exe" "\$@" </dev/null 2>&1 | cat
EOF
chmod +x "$home/bin/python"
HOME=$home "$home/bin/python" -c ""  # makes Wine's own folders, some as links into HOME
