#!/usr/bin/env bash
# Runs the kernels' tests on processors with AVX-512 that Bochs emulates, which qemu cannot.
# Usage: bochs.sh STATIC_TESTS LINUX_IMAGE
# On Debian it needs: bochs bochs-term bochsbios vgabios busybox-static cpio isolinux xorriso.
set -euo pipefail
[[ -f ${2:-} ]] || { echo "Name an x86-64 Linux image to boot, as KERNEL=/boot/vmlinuz-..." >&2; exit 2; }
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
mkdir "$folder"/{root,disc}
cp "$1" "$folder/root/tests"
cp "$2" "$folder/disc/linux"
cd "$folder"

cp "$(command -v busybox)" root/
cat > root/init <<'END'
#!/busybox sh
ORTCORE_CPU_ISA=avx512 /tests kernels
echo "tests exited with $?"
/busybox sleep 1
/busybox poweroff -f
END
chmod +x root/init
(cd root && find . | cpio --quiet -o -H newc > ../disc/initrd)
cp /usr/lib/ISOLINUX/isolinux.bin /usr/lib/syslinux/modules/bios/ldlinux.c32 disc/
# Bochs 2.7 misreports the sizes of its compacted register areas, and Linux would then turn AVX off.
echo "default linux initrd=initrd console=ttyS0 quiet mitigations=off clearcpuid=xsaves,xsavec,pku,fsrm" \
    > disc/isolinux.cfg
xorrisofs -quiet -o disc.iso -b isolinux.bin -no-emul-boot -boot-load-size 4 -boot-info-table disc

for model in corei7_skylake_x corei7_icelake_u; do # The second has VNNI.
    cat > settings <<END
cpu: model=$model, ips=400000000, reset_on_triple_fault=0
megs: 256
ata0-master: type=cdrom, path=disc.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=$model.txt
display_library: term
sound: driver=dummy
log: /dev/null
panic: action=fatal
END
    echo continue > commands
    TERM=vt100 timeout 1800 script -qc "bochs -q -f settings -rc commands" screen.txt < /dev/null > /dev/null || true
    echo "$model:"
    cat "$model.txt" || tail screen.txt
    grep -q "tests exited with 0" "$model.txt"
done
