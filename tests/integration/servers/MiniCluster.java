import java.io.File;
import org.apache.hadoop.hdfs.MiniDFSCluster;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.server.MiniYARNCluster;

/**
 * Runs HDFS and YARN on loopback until standard input closes. The argument is the data directory. Prints "ready" and
 * the clients' settings as KEY=VALUE pairs on one line.
 */
public class MiniCluster {
    public static void main(String[] arguments) throws Exception {
        Thread.currentThread().setUncaughtExceptionHandler((thread, error) -> {
            error.printStackTrace();
            Runtime.getRuntime().halt(1); // the servers' threads would keep the JVM running
        });
        var settings = new YarnConfiguration();
        settings.set("dfs.permissions.enabled", "false");
        settings.set("dfs.namenode.fs-limits.min-block-size", "1024");
        settings.set("yarn.minicluster.fixed.ports", "false");
        settings.set("yarn.resourcemanager.hostname", "127.0.0.1");
        settings.set("yarn.resourcemanager.bind-host", "127.0.0.1");
        settings.set("yarn.nodemanager.bind-host", "127.0.0.1");
        settings.set("yarn.minicluster.yarn.nodemanager.resource.memory-mb", "12288");
        settings.set("yarn.scheduler.minimum-allocation-mb", "256");
        settings.set("yarn.scheduler.capacity.root.queues", "default");
        settings.set("yarn.scheduler.capacity.root.default.capacity", "100");
        settings.set("yarn.scheduler.capacity.maximum-am-resource-percent", "1");
        settings.set("yarn.nodemanager.user-home-dir", System.getProperty("user.home")); // has the kernel cache
        settings.set("yarn.nodemanager.admin-env", "JAVA_HOME=" + System.getProperty("java.home"));
        settings.set("yarn.nodemanager.pmem-check-enabled", "false");
        settings.set("yarn.nodemanager.vmem-check-enabled", "false");
        settings.set("yarn.nodemanager.disk-health-checker.enable", "false");
        var hdfs = new MiniDFSCluster.Builder(settings, new File(arguments[0], "hdfs")).build();
        var yarn = new MiniYARNCluster("yarn", 1, 1, 1);
        yarn.init(settings);
        yarn.start();
        var line = new StringBuilder("ready fs.defaultFS=" + hdfs.getURI());
        for (var key : new String[] {"address", "scheduler.address", "webapp.address"}) {
            line.append(" yarn.resourcemanager." + key + "=" + yarn.getConfig().get("yarn.resourcemanager." + key));
        }
        System.out.println(line);
        System.in.readAllBytes();
        Runtime.getRuntime().halt(0);
    }
}
