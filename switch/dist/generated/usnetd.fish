# Print an optspec for argparse to handle cmd's options that are independent of any subcommand.
function __fish_usnetd_global_optspecs
    string join \n h/help V/version
end

function __fish_usnetd_needs_command
    # Figure out if the current invocation already has a command.
    set -l cmd (commandline -opc)
    set -e cmd[1]
    argparse -s (__fish_usnetd_global_optspecs) -- $cmd 2>/dev/null
    or return
    if set -q argv[1]
        # Also print the command, so this can be used to figure out what it is.
        echo $argv[1]
        return 1
    end
    return 0
end

function __fish_usnetd_using_subcommand
    set -l cmd (__fish_usnetd_needs_command)
    test -z "$cmd"
    and return 1
    contains -- $cmd[1] $argv
end

complete -c usnetd -n "__fish_usnetd_needs_command" -s h -l help -d 'Print help'
complete -c usnetd -n "__fish_usnetd_needs_command" -s V -l version -d 'Print version'
complete -c usnetd -n "__fish_usnetd_needs_command" -f -a "run" -d 'Drive a card, and switch its frames between services and the kernel'
complete -c usnetd -n "__fish_usnetd_needs_command" -f -a "try" -d 'Bind and run, and undo both unless `usnetd confirm` comes in time'
complete -c usnetd -n "__fish_usnetd_needs_command" -f -a "confirm" -d 'Keep what `usnetd try` has started; type it in a new login'
complete -c usnetd -n "__fish_usnetd_needs_command" -f -a "doctor" -d 'List the cards and check that this machine can run them; changes nothing'
complete -c usnetd -n "__fish_usnetd_needs_command" -f -a "bind" -d 'Record a card\'s bond, VLANs, addresses, routes and rules, and hand it to vfio-pci'
complete -c usnetd -n "__fish_usnetd_needs_command" -f -a "self-test" -d 'Test a bound card with the driver, and print a report for a bug report'
complete -c usnetd -n "__fish_usnetd_needs_command" -f -a "unbind" -d 'Remove what usnetd configured, and give a card back to the kernel as it was'
complete -c usnetd -n "__fish_usnetd_needs_command" -f -a "status" -d 'Show the card, its link and counters, each service with its ports, and drops by reason'
complete -c usnetd -n "__fish_usnetd_needs_command" -f -a "connections" -d 'List the TCP connections of services and the shield, with their queues, round trips and windows'
complete -c usnetd -n "__fish_usnetd_needs_command" -f -a "flows" -d 'List rules and flows with their owners'
complete -c usnetd -n "__fish_usnetd_needs_command" -f -a "route" -d 'Show where a service\'s packet to an address would go, and why'
complete -c usnetd -n "__fish_usnetd_needs_command" -f -a "top" -d 'Show live rates per port and service'
complete -c usnetd -n "__fish_usnetd_needs_command" -f -a "capture" -d 'Show frames with the verdict on each, or record them as pcapng'
complete -c usnetd -n "__fish_usnetd_needs_command" -f -a "metrics" -d 'Print the counters in Prometheus\'s text format'
complete -c usnetd -n "__fish_usnetd_needs_command" -f -a "ban" -d 'Keep addresses and networks from this host, and end their connections'
complete -c usnetd -n "__fish_usnetd_needs_command" -f -a "unban" -d 'Lift the bans of addresses and networks, and of all within them'
complete -c usnetd -n "__fish_usnetd_needs_command" -f -a "bans" -d 'List the bans, in a form that `usnetd ban --file` reads'
complete -c usnetd -n "__fish_usnetd_needs_command" -f -a "open" -d 'Open ports of the kernel\'s to the wire, until they are closed or usnetd restarts'
complete -c usnetd -n "__fish_usnetd_needs_command" -f -a "close" -d 'Close ports of the kernel\'s to new connections; a reload opens those of `kernel-port` again'
complete -c usnetd -n "__fish_usnetd_using_subcommand run" -l nic -d 'The card: a PCI address bound to vfio-pci, model:NAME, tap:NAME or macvtap:IFACE; repeatable, for a bond' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand run" -l bond -d 'Make a bond of the cards: lacp (all at once, as agreed with the switch) or active-backup' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand run" -l address -d 'An address to share between the kernel and the services; repeatable [default: those that the card had before `usnetd bind`]' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand run" -l gateway -d 'The default router; once for IPv4 and once for IPv6' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand run" -l kernel-port -d 'A port of the kernel\'s to open to the wire, such as tcp:22, 443/tcp, udp:60000-61000, tcp:ssh:192.0.2.0/24 or gre; repeatable' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand run" -l shield -d 'End the kernel\'s TCP connections in a process of our own, so that Linux sees no header that a peer wrote; turning this on or off resets open connections' -r -f -a "true\t''
false\t''"
complete -c usnetd -n "__fish_usnetd_using_subcommand run" -l shield-except -d 'A listening port, this host\'s or a peer\'s, whose connections stay out of the shield, such as tcp:179 or tcp:179:192.0.2.0/24; repeatable' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand run" -l closed -d 'What a packet for a closed port gets: reject (a reset or an ICMP error) or drop (nothing) [default: reject]' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand run" -l interface -d 'The name of the kernel\'s interface [default: usnet0]' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand run" -l mtu -d 'The MTU, up to 9000 [default: what the interface had, or 1500]' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand run" -l socket -d 'The control socket [default: $USNET_SOCKET, or /run/usnetd/control]' -r -F
complete -c usnetd -n "__fish_usnetd_using_subcommand run" -l legacy-socket -d 'Also serve the original usnetd\'s datagram protocol, on this socket' -r -F
complete -c usnetd -n "__fish_usnetd_using_subcommand run" -l metrics -d 'Serve Prometheus\'s metrics over HTTP, at /metrics, such as on 127.0.0.1:9586 or [::]:9586' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand run" -l allow-group -d 'The group whose members may attach services' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand run" -l user -d 'Become this user after start-up' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand run" -l cleanup-on-exit -d 'Remove the kernel\'s interface on exit, instead of keeping it for a restart' -r -f -a "true\t''
false\t''"
complete -c usnetd -n "__fish_usnetd_using_subcommand run" -l workers -d 'Forwarding threads, each with a queue pair [default: 1, or one for each of --cpus]' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand run" -l cpus -d 'Pin the forwarding threads to these CPUs, in order' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand run" -l busy-poll -d 'Never sleep: spend a core on each forwarding thread, for the lowest latency' -r -f -a "true\t''
false\t''"
complete -c usnetd -n "__fish_usnetd_using_subcommand run" -l state-dir -d 'Where `usnetd bind` keeps its records [default: /run/usnetd]' -r -F
complete -c usnetd -n "__fish_usnetd_using_subcommand run" -l ban-dir -d 'Where bans are kept; a folder on a disk makes them outlive a reboot [default: $STATE_DIRECTORY, or --state-dir]' -r -F
complete -c usnetd -n "__fish_usnetd_using_subcommand run" -l config -d 'A TOML file with any of these settings, and further links, filters, grants, quotas and endpoints; flags win over it' -r -F
complete -c usnetd -n "__fish_usnetd_using_subcommand run" -l check -d 'Check the flags and the file, and exit'
complete -c usnetd -n "__fish_usnetd_using_subcommand run" -s h -l help -d 'Print help'
complete -c usnetd -n "__fish_usnetd_using_subcommand try" -l nic -d 'The card: a PCI address bound to vfio-pci, model:NAME, tap:NAME or macvtap:IFACE; repeatable, for a bond' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand try" -l bond -d 'Make a bond of the cards: lacp (all at once, as agreed with the switch) or active-backup' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand try" -l address -d 'An address to share between the kernel and the services; repeatable [default: those that the card had before `usnetd bind`]' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand try" -l gateway -d 'The default router; once for IPv4 and once for IPv6' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand try" -l kernel-port -d 'A port of the kernel\'s to open to the wire, such as tcp:22, 443/tcp, udp:60000-61000, tcp:ssh:192.0.2.0/24 or gre; repeatable' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand try" -l shield -d 'End the kernel\'s TCP connections in a process of our own, so that Linux sees no header that a peer wrote; turning this on or off resets open connections' -r -f -a "true\t''
false\t''"
complete -c usnetd -n "__fish_usnetd_using_subcommand try" -l shield-except -d 'A listening port, this host\'s or a peer\'s, whose connections stay out of the shield, such as tcp:179 or tcp:179:192.0.2.0/24; repeatable' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand try" -l closed -d 'What a packet for a closed port gets: reject (a reset or an ICMP error) or drop (nothing) [default: reject]' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand try" -l interface -d 'The name of the kernel\'s interface [default: usnet0]' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand try" -l mtu -d 'The MTU, up to 9000 [default: what the interface had, or 1500]' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand try" -l socket -d 'The control socket [default: $USNET_SOCKET, or /run/usnetd/control]' -r -F
complete -c usnetd -n "__fish_usnetd_using_subcommand try" -l legacy-socket -d 'Also serve the original usnetd\'s datagram protocol, on this socket' -r -F
complete -c usnetd -n "__fish_usnetd_using_subcommand try" -l metrics -d 'Serve Prometheus\'s metrics over HTTP, at /metrics, such as on 127.0.0.1:9586 or [::]:9586' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand try" -l allow-group -d 'The group whose members may attach services' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand try" -l user -d 'Become this user after start-up' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand try" -l cleanup-on-exit -d 'Remove the kernel\'s interface on exit, instead of keeping it for a restart' -r -f -a "true\t''
false\t''"
complete -c usnetd -n "__fish_usnetd_using_subcommand try" -l workers -d 'Forwarding threads, each with a queue pair [default: 1, or one for each of --cpus]' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand try" -l cpus -d 'Pin the forwarding threads to these CPUs, in order' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand try" -l busy-poll -d 'Never sleep: spend a core on each forwarding thread, for the lowest latency' -r -f -a "true\t''
false\t''"
complete -c usnetd -n "__fish_usnetd_using_subcommand try" -l state-dir -d 'Where `usnetd bind` keeps its records [default: /run/usnetd]' -r -F
complete -c usnetd -n "__fish_usnetd_using_subcommand try" -l ban-dir -d 'Where bans are kept; a folder on a disk makes them outlive a reboot [default: $STATE_DIRECTORY, or --state-dir]' -r -F
complete -c usnetd -n "__fish_usnetd_using_subcommand try" -l config -d 'A TOML file with any of these settings, and further links, filters, grants, quotas and endpoints; flags win over it' -r -F
complete -c usnetd -n "__fish_usnetd_using_subcommand try" -l for -d 'How long to wait for the confirmation' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand try" -l guardian -d 'Be the process that does the work, away from the terminal'
complete -c usnetd -n "__fish_usnetd_using_subcommand try" -s h -l help -d 'Print help'
complete -c usnetd -n "__fish_usnetd_using_subcommand confirm" -l socket -d 'The daemon\'s control socket [default: $USNET_SOCKET, or /run/usnetd/control]' -r -F
complete -c usnetd -n "__fish_usnetd_using_subcommand confirm" -s h -l help -d 'Print help'
complete -c usnetd -n "__fish_usnetd_using_subcommand doctor" -s h -l help -d 'Print help'
complete -c usnetd -n "__fish_usnetd_using_subcommand bind" -l state-dir -d 'Where the card\'s former configuration is kept' -r -F
complete -c usnetd -n "__fish_usnetd_using_subcommand bind" -l force -d 'Go ahead although the card carries the default route or an interface that would be lost, is in a bridge, or although the other port of its IOMMU group has addresses'
complete -c usnetd -n "__fish_usnetd_using_subcommand bind" -s h -l help -d 'Print help'
complete -c usnetd -n "__fish_usnetd_using_subcommand self-test" -s h -l help -d 'Print help'
complete -c usnetd -n "__fish_usnetd_using_subcommand unbind" -l state-dir -d 'Where the card\'s former configuration is kept' -r -F
complete -c usnetd -n "__fish_usnetd_using_subcommand unbind" -s h -l help -d 'Print help'
complete -c usnetd -n "__fish_usnetd_using_subcommand status" -l socket -d 'The daemon\'s control socket [default: $USNET_SOCKET, or /run/usnetd/control]' -r -F
complete -c usnetd -n "__fish_usnetd_using_subcommand status" -l json -d 'Print JSON instead of tables'
complete -c usnetd -n "__fish_usnetd_using_subcommand status" -s h -l help -d 'Print help'
complete -c usnetd -n "__fish_usnetd_using_subcommand connections" -l port -d 'Only those with this local or remote port, such as 443, https or 8000-8099; repeatable' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand connections" -l peer -d 'Only those with a peer at this address or in this network; repeatable' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand connections" -l process -d 'Only those of the process with this name or id; repeatable' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand connections" -l state -d 'Only those in this state; repeatable' -r -f -a "listen\t''
syn-sent\t''
syn-received\t''
established\t''
fin-wait-1\t''
fin-wait-2\t''
close-wait\t''
closing\t''
last-ack\t''"
complete -c usnetd -n "__fish_usnetd_using_subcommand connections" -l socket -d 'The daemon\'s control socket [default: $USNET_SOCKET, or /run/usnetd/control]' -r -F
complete -c usnetd -n "__fish_usnetd_using_subcommand connections" -s l -l listening -d 'List the listeners instead'
complete -c usnetd -n "__fish_usnetd_using_subcommand connections" -s a -l all -d 'List the listeners too'
complete -c usnetd -n "__fish_usnetd_using_subcommand connections" -s t -d 'Flags of `ss` for what is always so'
complete -c usnetd -n "__fish_usnetd_using_subcommand connections" -l json -d 'Print JSON instead of tables'
complete -c usnetd -n "__fish_usnetd_using_subcommand connections" -s h -l help -d 'Print help'
complete -c usnetd -n "__fish_usnetd_using_subcommand flows" -l socket -d 'The daemon\'s control socket [default: $USNET_SOCKET, or /run/usnetd/control]' -r -F
complete -c usnetd -n "__fish_usnetd_using_subcommand flows" -l json -d 'Print JSON instead of tables'
complete -c usnetd -n "__fish_usnetd_using_subcommand flows" -s h -l help -d 'Print help'
complete -c usnetd -n "__fish_usnetd_using_subcommand route" -l from -l source -d 'The address that the socket is bound to [default: the route\'s choice]' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand route" -l user -d 'The service\'s user [default: yours]' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand route" -l protocol -d 'The socket\'s protocol [default: the one that a port names, or tcp]' -r -f -a "tcp\t''
udp\t''"
complete -c usnetd -n "__fish_usnetd_using_subcommand route" -l port -l dport -d 'The destination\'s port, such as 443, https or udp:53' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand route" -l source-port -l sport -d 'The socket\'s own port' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand route" -l tos -d 'The socket\'s type of service or traffic class, such as 16 or 0x10' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand route" -l socket -d 'The daemon\'s control socket [default: $USNET_SOCKET, or /run/usnetd/control]' -r -F
complete -c usnetd -n "__fish_usnetd_using_subcommand route" -l json -d 'Print JSON instead of tables'
complete -c usnetd -n "__fish_usnetd_using_subcommand route" -s h -l help -d 'Print help'
complete -c usnetd -n "__fish_usnetd_using_subcommand top" -s n -l iterations -d 'Stop after this many screens' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand top" -l socket -d 'The daemon\'s control socket [default: $USNET_SOCKET, or /run/usnetd/control]' -r -F
complete -c usnetd -n "__fish_usnetd_using_subcommand top" -s h -l help -d 'Print help'
complete -c usnetd -n "__fish_usnetd_using_subcommand capture" -s w -l write -d 'Write pcapng to this file, or with - to standard output' -r -F
complete -c usnetd -n "__fish_usnetd_using_subcommand capture" -s c -l count -d 'Stop after this many frames' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand capture" -s s -l snap-length -d 'Write only the start of each frame; 0 is all of it' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand capture" -l port -d 'Only frames from or to this port, such as 53, tcp:443 or udp:60000-61000; repeatable' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand capture" -l host -d 'Only frames from or to this address or network; repeatable' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand capture" -l protocol -d 'Only frames of this protocol, such as tcp, udp, icmp, icmpv6, arp or 47; repeatable' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand capture" -l service -d 'Only frames from or for the service with this name or process id, or the kernel; repeatable' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand capture" -s i -l link -d 'Only frames of the link with this interface; repeatable' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand capture" -l reason -d 'Only frames that were dropped for this reason, as `status` names it; repeatable' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand capture" -l socket -d 'The daemon\'s control socket [default: $USNET_SOCKET, or /run/usnetd/control]' -r -F
complete -c usnetd -n "__fish_usnetd_using_subcommand capture" -l dropped -d 'Only frames that were dropped'
complete -c usnetd -n "__fish_usnetd_using_subcommand capture" -s n -d 'The flag of `tcpdump` for what is always so'
complete -c usnetd -n "__fish_usnetd_using_subcommand capture" -s h -l help -d 'Print help'
complete -c usnetd -n "__fish_usnetd_using_subcommand metrics" -l socket -d 'The daemon\'s control socket [default: $USNET_SOCKET, or /run/usnetd/control]' -r -F
complete -c usnetd -n "__fish_usnetd_using_subcommand metrics" -s h -l help -d 'Print help'
complete -c usnetd -n "__fish_usnetd_using_subcommand ban" -s f -l file -d 'A list with one to a line, or - for standard input; repeatable' -r -F
complete -c usnetd -n "__fish_usnetd_using_subcommand ban" -l for -d 'Lift the ban after this long, such as 10m or 7d [default: never]' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand ban" -l socket -d 'The daemon\'s control socket [default: $USNET_SOCKET, or /run/usnetd/control]' -r -F
complete -c usnetd -n "__fish_usnetd_using_subcommand ban" -l force -d 'Go ahead although this takes in the address that you are logged in from'
complete -c usnetd -n "__fish_usnetd_using_subcommand ban" -s h -l help -d 'Print help'
complete -c usnetd -n "__fish_usnetd_using_subcommand unban" -s f -l file -d 'A list with one to a line, or - for standard input; repeatable' -r -F
complete -c usnetd -n "__fish_usnetd_using_subcommand unban" -l socket -d 'The daemon\'s control socket [default: $USNET_SOCKET, or /run/usnetd/control]' -r -F
complete -c usnetd -n "__fish_usnetd_using_subcommand unban" -s h -l help -d 'Print help'
complete -c usnetd -n "__fish_usnetd_using_subcommand bans" -l socket -d 'The daemon\'s control socket [default: $USNET_SOCKET, or /run/usnetd/control]' -r -F
complete -c usnetd -n "__fish_usnetd_using_subcommand bans" -l json -d 'Print JSON instead'
complete -c usnetd -n "__fish_usnetd_using_subcommand bans" -s h -l help -d 'Print help'
complete -c usnetd -n "__fish_usnetd_using_subcommand open" -l from -d 'Only for this address or network; repeatable' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand open" -l for -d 'Close them after this long, such as 90s or 2h' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand open" -l socket -d 'The daemon\'s control socket [default: $USNET_SOCKET, or /run/usnetd/control]' -r -F
complete -c usnetd -n "__fish_usnetd_using_subcommand open" -s h -l help -d 'Print help'
complete -c usnetd -n "__fish_usnetd_using_subcommand close" -l from -d 'Only for this address or network; repeatable' -r
complete -c usnetd -n "__fish_usnetd_using_subcommand close" -l socket -d 'The daemon\'s control socket [default: $USNET_SOCKET, or /run/usnetd/control]' -r -F
complete -c usnetd -n "__fish_usnetd_using_subcommand close" -s h -l help -d 'Print help'
