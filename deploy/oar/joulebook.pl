
# Title : joulebook
# Description : An admission rule for OAR 2. It says how the user's energy budget stands, holds a job whose budget is
# exhausted until joulebook lets it in, and can send a job of low priority to another queue. It refuses no job, and
# does nothing on the word of a file that is missing, damaged or stale. Add it last; docs/managers.md#the-admission-rule has the rest.
{
    # budget_file and priority_file under [feedback]. The user oar must be able to read them where oarsub runs.
    my $budget_file = "/var/lib/joulebook-oar/budgets";
    my $priority_file = "/var/lib/joulebook-oar/priority.json";
    # A queue below default, for jobs whose factor is under $low_factor or whose budget deprioritises them.
    my $low_queue = "";
    my $low_factor = 0.25;
    my $max_age_s = 900;

    my $text_of = sub {
        -f $_[0] and open(my $file, "<", $_[0]) or die;
        local $/;
        return scalar <$file>;
    };
    my $account = defined($project) && $project ne "" ? $project : "default";
    my ($is_held, $is_low);
    local $@;

    eval {
        my $text = $text_of->($budget_file);
        $text =~ /\Ajoulebook-budgets 1 (\d+)\n/ && time() <= $1 or die;
        my $notice = sub { $text =~ /\n\Q$_[0]\E\t\Q$_[1]\E\t([^\n]+)\n/ ? $1 : undef };
        my @notices = ($notice->("*", $account), $notice->($user, $account) // $notice->($user, "*"));
        for my $line (grep { defined } @notices) {
            print("[ENERGY] $line\n");
            $is_held = 1 if $line =~ / New jobs stay pending\.\z/;
            $is_low = 1 if $line =~ / Jobs get the lowest priority\.\z/;
        }
    };

    eval {
        require JSON;
        require Time::Local;
        my $feed = JSON::decode_json($text_of->($priority_file));
        my ($year, $month, @rest) = $feed->{computed} =~ /\A(\d+)-(\d+)-(\d+)T(\d+):(\d+):(\d+)[.\d]*Z\z/ or die;
        my $age_s = time() - Time::Local::timegm(reverse(@rest), $month - 1, $year);
        die if $feed->{stale} or abs($age_s) > $max_age_s;
        # It lists the jobs that wait, and a user's jobs in one project share a factor.
        for my $job (@{$feed->{jobs}}) {
            next unless ($job->{user} // "") eq $user && ($job->{account} // "") eq $account;
            $is_low = 1 if ($job->{factor} // "") =~ /\A[0-9]/ && $job->{factor} < $low_factor;
        }
    } if $low_queue ne "";

    # A reservation cannot wait. The owner's own --hold is not for joulebook to release.
    if ($is_held && $reservationField eq "None" && !defined($job_hold)) {
        $job_hold = 1;
        push(@{$type_list}, "joulebook=held");
    }
    if ($is_low && $low_queue ne "" && $queue_name eq "default" && $reservationField eq "None") {
        $queue_name = $low_queue;
        print("[ENERGY] Your recent use of energy puts this job in the queue $low_queue.\n");
    }
}
