//! One program, compiled with each import. It uses the ways of writing that a look-alike could break.

macro_rules! program {
    ($name:ident, $($library:ident)::+) => {
        mod $name {
            use std::io::*;
            use $($library)::+::*;

            struct Port(u16);

            impl ToSocketAddrs for Port {
                type Iter = <(Ipv4Addr, u16) as ToSocketAddrs>::Iter;

                fn to_socket_addrs(&self) -> Result<Self::Iter> {
                    (Ipv4Addr::LOCALHOST, self.0).to_socket_addrs()
                }
            }

            #[derive(Debug)]
            struct Server(TcpListener);

            fn listen<A: ToSocketAddrs>(address: A) -> Result<Server> {
                TcpListener::bind(&address).map(Server)
            }

            fn first(mut incoming: Incoming<'_>) -> Result<TcpStream> {
                incoming.next().ok_or(Error::from(ErrorKind::NotFound))?
            }

            pub(super) fn run() -> std::result::Result<String, Box<dyn std::error::Error + Send + Sync>> {
                let server = listen(format!("{}:0", "127.0.0.1".parse::<IpAddr>()?))?;
                let address: SocketAddr = server.0.local_addr()?;
                let all: Vec<SocketAddr> = ("localhost", address.port()).to_socket_addrs()?.collect();
                let client = TcpStream::connect::<&[SocketAddr]>(&all)?;
                let accepted = first(server.0.incoming())?;
                let mut writer: Box<dyn Write + Send> = Box::new(BufWriter::new(client.try_clone()?));
                writeln!(writer, "hello")?;
                writer.flush()?;
                client.shutdown(Shutdown::Write)?;
                let line = BufReader::new(std::sync::Arc::new(accepted).as_ref()).lines().next();

                let socket = UdpSocket::bind(Port(0))?;
                socket.send_to(b"again", &Port(socket.local_addr()?.port()))?;
                let len = socket.recv(&mut [0; 10])?;
                let shown = format!("{server:?} {client:?} {socket:?}");
                let names = shown.split(' ').filter(|word| word.starts_with(char::is_alphabetic));
                Ok(format!("{line:?} {len} {:?}", Vec::from_iter(names.filter(|name| *name != "fd:"))))
            }
        }
    };
}

program!(before, std::net);
program!(after, usnet_sockets);

#[test]
fn a_program_needs_only_another_import() {
    usnet_hw_tests::isolated(|| assert_eq!(after::run().unwrap(), before::run().unwrap()));
}
