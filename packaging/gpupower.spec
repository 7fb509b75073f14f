# `make rpm` packs programs that are already built. To build from a source archive instead:
#
#   rpmbuild -bb --define "package_version $(packaging/version.sh)" packaging/gpupower.spec

%global debug_package %{nil}
%global _build_id_links none
%{!?packaging:%global packaging packaging}

Name:           gpupower
Version:        %{package_version}
Release:        %{?revision}%{!?revision:1}%{?dist}
Summary:        Named GPU power profiles and per-job GPU energy for Slurm
License:        Apache-2.0
%if %{undefined built}
Source0:        gpupower.tar.gz
BuildRequires:  cargo clang-devel gcc make slurm-devel
%endif

%description
A SPANK plugin and the gpupower command. The plugin loads only in the Slurm
release that the version names. It is inactive until the line in
/usr/share/gpupower/plugstack.conf is added to Slurm's plugstack.conf.

%if %{undefined built}
%prep
%setup -q -n gpupower

%build
make build
%endif

%install
%{packaging}/install.sh %{?built}%{!?built:target/built} %{buildroot} /usr
install -D -m 644 -t %{buildroot}/etc/gpupower %{buildroot}/usr/share/gpupower/*.toml

%post
[ ! -d /run/systemd/system ] || systemctl daemon-reload || :

%preun
[ "$1" -ne 0 ] || /usr/lib/gpupower/deactivate --removing

%postun
[ ! -d /run/systemd/system ] || systemctl daemon-reload || :

%files
%dir /etc/gpupower
%config(noreplace) /etc/gpupower/*.toml
/usr/bin/gpupower
/usr/lib/gpupower
/usr/lib/systemd/system/gpupower-budget.service
/usr/lib/systemd/system/gpupower-restore.*
/usr/share/gpupower
/usr/share/bash-completion/completions/gpupower
/usr/share/fish/vendor_completions.d/gpupower.fish
/usr/share/zsh/site-functions/_gpupower
/usr/share/man/man?/gpupower*
%dir /usr/share/doc/gpupower
%license /usr/share/doc/gpupower/LICENSE
